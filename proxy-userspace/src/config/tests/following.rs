//! Real files and real inotify, with ticks in place of time. Ten ticks are two seconds.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::symlink,
    path::PathBuf,
    time::Duration,
};

use inotify::Inotify;
use tempfile::TempDir;

use crate::{
    config::follow::{FileWatcher, follow},
    model::settings::Config,
};

fn text(flows: u32) -> String {
    format!("version: v1\nlimits:\n  flows: {flows}")
}

/// A config mounted as kubelet mounts a ConfigMap, and its watcher.
struct Mount {
    folder: TempDir,
    path: PathBuf,
    watcher: FileWatcher,
}

impl Mount {
    fn new(with_inotify: bool) -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("config.yaml");
        Self::publish(&folder, 100);
        symlink("..data/config.yaml", &path).unwrap();
        let inotify = with_inotify.then(|| Inotify::init().unwrap());
        let watcher = FileWatcher::new(path.clone(), inotify);
        Self {
            folder,
            path,
            watcher,
        }
    }

    fn publish(folder: &TempDir, flows: u32) {
        let at = |name: &str| folder.path().join(name);
        let (old, new) = (at("..data").canonicalize(), at(&format!("..{flows}")));
        fs::create_dir(&new).unwrap();
        fs::write(new.join("config.yaml"), text(flows)).unwrap();
        symlink(new, at("..data_tmp")).unwrap();
        fs::rename(at("..data_tmp"), at("..data")).unwrap();
        if let Ok(old) = old {
            fs::remove_dir_all(old).unwrap();
        }
    }

    /// What is reported within so many ticks: `limits.flows`, or `None` for an error.
    fn reports(&mut self, ticks: usize) -> Vec<Option<u32>> {
        let changes = (0..ticks).filter_map(|_| self.watcher.tick::<Config>());
        changes
            .map(|change| change.ok().map(|config| config.limits.flows))
            .collect()
    }
}

#[test]
fn each_kind_of_change_is_reported_once_with_or_without_inotify() {
    for mut mount in [true, false].map(Mount::new) {
        assert_eq!(mount.reports(9), []);
        for flows in [101, 102] {
            Mount::publish(&mount.folder, flows);
            assert_eq!(mount.reports(9), [Some(flows)], "symlink swap");
        }
        fs::write(&mount.path, text(1030)).unwrap();
        assert_eq!(mount.reports(9), [Some(1030)], "write in place");
        fs::write(&mount.path, text(1030)).unwrap();
        assert_eq!(mount.reports(9), [], "same content");

        let draft = mount.path.with_extension("new");
        fs::write(&draft, text(104)).unwrap();
        fs::rename(draft, &mount.path).unwrap();
        assert_eq!(mount.reports(9), [Some(104)], "rename");
        fs::write(&mount.path, "version: v9").unwrap();
        assert_eq!(mount.reports(9), [None], "bad edit");
        fs::remove_file(&mount.path).unwrap();
        assert_eq!(mount.reports(9), [None], "deletion");
        fs::write(&mount.path, text(104)).unwrap();
        assert_eq!(mount.reports(9), [Some(104)], "return");
    }
}

#[test]
fn a_valid_half_is_not_applied_while_its_writer_is_at_work() {
    for (with_inotify, pause) in [(true, 40), (false, 4)] {
        let mut mount = Mount::new(with_inotify);
        let mut file = File::create(&mount.path).unwrap();
        file.write_all(text(20).as_bytes()).unwrap();
        assert_eq!(mount.reports(pause), []);
        file.write_all(b"48").unwrap();
        drop(file);
        assert_eq!(mount.reports(9), [Some(2048)]);
    }
}

#[test]
fn a_writer_that_never_closes_is_believed_in_the_end() {
    let mut mount = Mount::new(true);
    let mut file = File::create(&mount.path).unwrap();
    file.write_all(text(200).as_bytes()).unwrap();
    assert_eq!(mount.reports(60), [Some(200)]);
}

#[test]
fn a_file_that_is_gone_for_a_moment_is_no_error() {
    let mut mount = Mount::new(true);
    fs::remove_file(&mount.path).unwrap();
    assert_eq!(mount.reports(3), []);
    fs::write(&mount.path, text(200)).unwrap();
    assert_eq!(mount.reports(9), [Some(200)]);
}

#[tokio::test]
async fn the_receiver_gets_the_change() {
    let mount = Mount::new(false);
    let mut changes = follow::<Config>(&mount.path);
    Mount::publish(&mount.folder, 200);
    let change = tokio::time::timeout(Duration::from_secs(30), changes.recv()).await;
    assert_eq!(change.unwrap().unwrap().unwrap().limits.flows, 200);
}
