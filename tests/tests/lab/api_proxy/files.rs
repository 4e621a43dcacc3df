//! Certificates and tokens as people and programs leave them.

use outfall_tests::{Finished, Process, proxy::binary};

use super::*;

fn outfall(scene: &Scene, line: &str) -> Finished {
    let mut command = scene.netns.command(binary());
    command
        .args(line.split(' '))
        .current_dir(scene.proxy.folder());
    Process::spawn(command).wait()
}

#[test]
fn a_ca_behind_a_byte_order_mark_is_trusted() {
    let scene = Scene::new(json!({}));
    let (proxy, second) = (&scene.proxy, Authority::new("second"));
    proxy.store(
        "clients.crt",
        &format!("{}\u{feff}{}", proxy.authority.pem(), second.pem()),
    );
    let bob = second.user("bob", &[]);
    eventually("bob is served", || {
        proxy.connect(Some(&bob)).call(PODS, &[]).status == 200
    });
    assert_eq!(scene.connect().call(PODS, &[]).status, 200);
}

#[test]
fn a_ca_whose_key_cannot_be_used_stops_the_start_and_is_named() {
    let scene = Scene::new(json!({}));
    let folder = scene.proxy.folder().display();
    for (key, cause) in [
        ("ec -pkeyopt ec_paramgen_curve:P-521", "P-521"),
        ("rsa:1024", "bits"),
    ] {
        scene.netns.exec(&format!(
            "openssl req -x509 -newkey {key} -nodes -subj /CN=odd -keyout {folder}/odd.key -out {folder}/clients.crt"
        ));
        let end = outfall(&scene, "api-proxy --config=config.yaml");
        assert_eq!(end.status.code(), Some(2));
        assert!(
            end.stderr.contains("CN=odd") && end.stderr.contains(cause),
            "{end:?}"
        );
    }
}

#[test]
fn check_config_judges_the_files_that_exist() {
    let scene = Scene::new(json!({}));
    let check = || outfall(&scene, "check-config --api-proxy config.yaml");
    for name in ["clients.crt", "tls.crt", "tls.key", "upstream.crt", "token"] {
        check().success();
        let path = scene.proxy.folder().join(name);
        let good = std::fs::read_to_string(&path).unwrap();
        scene.proxy.store(name, "some junk");
        let end = check();
        assert_eq!(end.status.code(), Some(2), "{name}");
        assert!(
            end.stderr.contains(name) && !end.stderr.contains("junk"),
            "{end:?}"
        );

        std::fs::remove_file(path).unwrap();
        let end = check();
        assert!(
            end.status.success() && end.stderr.contains("not checked"),
            "{end:?}"
        );
        scene.proxy.store(name, &good);
    }
}

#[test]
fn half_a_token_is_not_sent_even_after_an_edit_of_the_config() {
    let scene = Scene::new(json!({}));
    let (proxy, mut wire) = (&scene.proxy, scene.connect());
    let mut sends = |token: &str| {
        assert_eq!(wire.call(PODS, &[]).status, 200);
        scene.upstream.last().all("authorization") == [format!("Bearer {token}")]
    };
    let [first, second] =
        ["a", "b"].map(|letter| format!("eyJrZXki.eyJ{letter}.{}", letter.repeat(342)));
    proxy.store("token", &first);
    eventually("the first is sent", || sends(&first));

    proxy.store("token", &second[..second.len() / 2]);
    let mut config = proxy.config.clone();
    config["allowSystem"] = json!(["system:monitoring"]);
    proxy.store("config.yaml", &config.to_string());
    eventually("both are seen", || {
        let log = proxy.process.stderr();
        assert!(sends(&first));
        log.contains("cut short") && log.contains("applied the edited config")
    });
    proxy.store("token", &second);
    eventually("the second is sent", || sends(&second));
}
