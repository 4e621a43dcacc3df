//! One boot of a kernel under qemu. The guest has no disk and no network device.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{self, Command},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};

use crate::{
    build::target_directory,
    shell::{Priority, Run, find},
};

/// Kernel parameters that spare the emulator work. With `norandmaps` it translates a program only once.
const HASTE: &str = "mitigations=off cryptomgr.notests init_on_alloc=0 norandmaps";

/// The files of a guest. Dropping it removes them.
pub struct Guest {
    kernel: PathBuf,
    directory: PathBuf,
}

impl Guest {
    /// `kernel` holds `vmlinuz` and `lib/modules`.
    pub fn new(kernel: &Path, series: &str) -> Result<Self> {
        let guest = Self {
            kernel: kernel.join("vmlinuz"),
            directory: target_directory().join(format!("vm-{series}-{}", process::id())),
        };
        let busybox = find("busybox").context("busybox is missing")?;
        guest.add_file(&busybox, "busybox/busybox")?;
        Command::new("cp")
            .arg("-R")
            .args([kernel.join("lib"), guest.root()])
            .run()?;
        Ok(guest)
    }

    fn root(&self) -> PathBuf {
        self.directory.join("root")
    }

    pub fn add_file(&self, file: &Path, place: &str) -> Result<()> {
        let place = self.root().join(place.trim_start_matches('/'));
        fs::create_dir_all(place.parent().context("a file needs a directory")?)?;
        fs::copy(file, place).with_context(|| format!("cannot copy {}", file.display()))?;
        Ok(())
    }

    /// Puts a program on the guest's `PATH`, with its libraries.
    pub fn add_program(&self, program: &Path, name: &str) -> Result<()> {
        self.add_file(program, &format!("bin/{name}"))?;
        // `ldd` fails for a static program.
        let libraries = Command::new("ldd").arg(program).read().unwrap_or_default();
        let words = libraries.split_whitespace();
        words
            .filter(|word| word.starts_with('/'))
            .try_for_each(|library| self.add_file(Path::new(library), library))
    }

    /// Boots, and runs a shell script, whose lines go to `output`. It must succeed within `limit`.
    pub fn run(
        &self,
        script: &str,
        limit: Duration,
        priority: Priority,
        output: &mut dyn FnMut(&str),
    ) -> Result<()> {
        self.pack(script)?;
        let start = Instant::now();
        let end = priority.apply(&self.qemu(limit)).follow(output);

        let read = |name| fs::read_to_string(self.directory.join(name)).unwrap_or_default();
        let console = read("console");
        if end.is_err() && start.elapsed() >= limit {
            bail!("the guest still ran after {limit:?}, and was ended\n{console}");
        }
        end.context("qemu failed")?;
        match read("status").trim() {
            "" => bail!("the guest stopped before its job had ended\n{console}"),
            _ if console.contains("Call Trace:") => bail!("the kernel complained\n{console}"),
            "0" => Ok(()),
            status => bail!("the guest's job failed (exit status: {status})\n{console}"),
        }
    }

    fn pack(&self, script: &str) -> Result<()> {
        fs::write(self.root().join("init"), include_str!("init.sh"))?;
        fs::write(self.root().join("job"), script)?;
        let pack =
            "chmod -R a+rX . && chmod +x init && find . | busybox cpio -o -H newc >../initrd";
        Command::new("sh")
            .args(["-c", pack])
            .current_dir(self.root())
            .read()
            .map(drop)
    }

    fn qemu(&self, limit: Duration) -> Command {
        // The limit holds also if this process is killed.
        let mut command = Command::new("timeout");
        command
            .args(["--foreground", "--kill-after=5"])
            .arg(limit.as_secs().to_string())
            .arg("qemu-system-x86_64")
            .args("-nodefaults -nic none -display none -no-reboot -m 3G".split(' '))
            .args("-serial file:console -serial stdio -serial file:status".split(' '))
            .args(processor().split(' '))
            .args(["-initrd", "initrd", "-kernel"])
            .arg(&self.kernel)
            .arg("-append")
            .arg(format!("console=ttyS0 loglevel=5 panic=-1 {HASTE}"))
            .current_dir(&self.directory);
        command
    }
}

/// `/dev/kvm` can exist on a processor that cannot run a guest.
pub fn has_kvm() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut flags = processor.split_whitespace();
    flags.any(|flag| flag == "vmx" || flag == "svm")
        && File::options().write(true).open("/dev/kvm").is_ok()
}

fn processor() -> &'static str {
    if has_kvm() {
        return "-accel kvm -cpu host -smp 2";
    }
    // The guest's clock counts instructions and skips idle time, so neither slow emulation nor
    // a busy machine makes a timer fire early.
    "-accel tcg -icount shift=0,sleep=off"
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.directory);
    }
}
