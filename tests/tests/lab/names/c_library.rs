//! The same files and the same servers give Outfall the addresses that they give `getaddrinfo`.

use std::collections::BTreeSet;

use super::*;

/// Each name has an address of its own, so an answer shows which was asked for.
const ZONE: [&str; 10] = [
    "db",
    "db.a.test",
    "db.b.test",
    "web",
    "api.b.test",
    "db.example.test",
    "db.example.test.a.test",
    "www.example.test",
    "www.example.test.b.test",
    "listed.test",
];
const TARGETS: [&str; 11] = [
    "db",
    "db.",
    "web",
    "api",
    "db.example.test",
    "db.example.test.",
    "www.example.test",
    "listed.test",
    "listed.test.",
    "alias",
    "dual.test.",
];

#[derive(Default)]
struct Case {
    /// `SERVER` stands for the server's address.
    resolv_conf: &'static str,
    variables: &'static [(&'static str, &'static str)],
    mode: Mode,
    /// How the server treats the names in `bad.test`.
    bad_domain: Option<Mode>,
}

impl Case {
    fn of(resolv_conf: &'static str) -> Self {
        Self {
            resolv_conf,
            ..Self::default()
        }
    }

    #[track_caller]
    fn assert_agreement(&self) {
        let lab = Lab::wired(Wiring {
            dual_stack: true,
            ..Wiring::default()
        });
        let dns = NameServer::start(&lab.target, Duration::from_secs(600));
        for (n, name) in (1..).zip(ZONE) {
            dns.set(name, &[[192, 0, 2, n].into()]);
        }
        dns.set("dual.test", &[lab.target.address(), lab.target.address6()]);
        dns.set_mode(self.mode);
        self.bad_domain
            .iter()
            .for_each(|mode| dns.set_mode_in("bad.test", *mode));
        let server = lab.target.address().to_string();
        dns.write("resolv.conf", &self.resolv_conf.replace("SERVER", &server));
        dns.write("hosts", "nonsense\n192.0.2.200 Listed.test alias # db\n");
        dns.write("nsswitch.conf", "hosts: files dns\n");

        let service = |(port, target)| Service::new(&format!("s{port}"), target).tcp(port, 1);
        let config = (PORT..)
            .zip(TARGETS)
            .map(service)
            .fold(Config::default(), Config::service);
        let with = |launch: Launch, (name, value): &(&str, &str)| launch.env(name, value);
        let mut proxy = lab.add_proxy();
        let lookups = TARGETS.map(|target| self.getaddrinfo(&proxy, &dns, target));
        proxy.start(self.variables.iter().fold(dns.launch(config), with));

        let mut resolved = 0;
        for ((port, target), lookup) in (PORT..).zip(TARGETS).zip(lookups) {
            let output = lookup.wait().stdout;
            let words = output.lines().filter_map(|line| line.split(' ').next());
            let theirs = BTreeSet::from_iter(words.map(|word| word.parse::<IpAddr>().unwrap()));
            let ours = status(&proxy, &format!("s{port}"))["addresses"].take();
            let ours: Option<BTreeSet<IpAddr>> = serde_json::from_value(ours).unwrap();
            assert_eq!(
                ours.unwrap_or_default(),
                theirs,
                "{target} by {:?}",
                self.resolv_conf
            );
            resolved += usize::from(!theirs.is_empty());
        }
        assert!(resolved >= 2, "the C library was not heard");
    }

    fn getaddrinfo(&self, host: &Netns, dns: &NameServer, name: &str) -> Process {
        let mut command = host.command("unshare");
        let script = r#"mount --bind "$0" /etc && exec getent ahosts "$1""#;
        command
            .args(["--mount", "sh", "-c", script])
            .arg(dns.etc())
            .arg(name);
        command.envs(self.variables.iter().copied());
        Process::spawn(command)
    }
}

#[test]
fn a_trailing_dot_keeps_a_name_from_the_search_list() {
    Case::of("nameserver SERVER\nsearch a.test b.test\noptions ndots:5\n").assert_agreement();
}

#[test]
fn use_vc_asks_over_tcp() {
    let case = Case::of("nameserver SERVER\noptions use-vc timeout:1\n");
    Case {
        mode: Mode::DeafToUdp,
        ..case
    }
    .assert_agreement();
}

#[test]
fn the_search_list_is_read_and_ordered_alike() {
    for text in [
        "nameserver SERVER\nsearch . a.test b.test\noptions ndots:5\n",
        "nameserver SERVER\nsearch a.test\ndomain b.test\noptions ndots:0 unheard-of\n",
        "nameserver SERVER\nsearch b.test a.test\noptions no-tld-query no-aaaa\n",
    ] {
        Case::of(text).assert_agreement();
    }
}

#[test]
fn the_environment_overrides_the_file() {
    let case = Case::of("nameserver SERVER\nsearch a.test\n");
    let variables = &[("LOCALDOMAIN", "b.test"), ("RES_OPTIONS", "ndots:3")];
    Case { variables, ..case }.assert_agreement();
}

#[test]
fn servfail_passes_one_search_domain_and_a_refusal_or_silence_ends_the_list() {
    for mode in [Mode::Failing, Mode::Refusing, Mode::Silent] {
        let case = Case::of(
            "nameserver SERVER\nsearch bad.test a.test b.test\noptions ndots:5 timeout:1 attempts:1\n",
        );
        Case {
            bad_domain: Some(mode),
            ..case
        }
        .assert_agreement();
    }
}

#[test]
fn a_slow_server_has_as_long_as_the_file_allows() {
    let mode = Mode::Slow(Duration::from_millis(2500));
    Case {
        mode,
        ..Case::of("nameserver SERVER\nsearch .\noptions timeout:20\n")
    }
    .assert_agreement();
}

#[test]
fn a_fourth_server_is_never_asked() {
    let case = Case::of(
        "nameserver 127.0.0.2\nnameserver 127.0.0.3\nnameserver 127.0.0.4\nnameserver SERVER\noptions timeout:1\n",
    );
    case.assert_agreement();
}
