//! One boot of a kernel under qemu. The guest has no disk and no network device.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{self, Command},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};

use crate::{
    arch::Arch,
    build::target_directory,
    shell::{Priority, Run, find},
};

/// Kernel parameters that spare the emulator work. With `norandmaps` it translates a program only once.
const HASTE: &str = "mitigations=off cryptomgr.notests init_on_alloc=0 norandmaps";

/// What the guest's three serial ports lead to.
const CHANNELS: &str = "-chardev file,id=console,path=console -chardev stdio,id=job
                        -chardev file,id=status,path=status";

/// The files of a guest. Dropping it removes them.
pub struct Guest {
    arch: Arch,
    kernel: PathBuf,
    directory: PathBuf,
}

impl Guest {
    /// `kernel` holds `vmlinuz` and `lib/modules`. A guest for another processor starts from the
    /// root file system `foreign`, which must have a static busybox.
    pub fn new(kernel: &Path, series: &str, arch: Arch, foreign: Option<&Path>) -> Result<Self> {
        let guest = Self {
            arch,
            kernel: kernel.join("vmlinuz"),
            directory: target_directory().join(format!("vm-{series}-{}", process::id())),
        };
        let busybox = foreign.map(|root| root.join("bin/busybox"));
        let busybox = busybox.or_else(|| find("busybox"));
        guest.add_file(&busybox.context("busybox is missing")?, "busybox/busybox")?;
        let copy = |from: &Path, to: &Path| Command::new("cp").arg("-RT").args([from, to]).run();
        if let Some(root) = foreign {
            copy(root, &guest.root())?;
        }
        fs::create_dir_all(guest.root().join("lib"))?;
        copy(
            &kernel.join("lib/modules"),
            &guest.root().join("lib/modules"),
        )?;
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
        // `ldd` fails for a static program, and for another processor's.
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
            .arg(format!("qemu-system-{}", self.arch.machine()))
            .args("-nodefaults -nic none -display none -no-reboot -m 3G".split(' '))
            .args(CHANNELS.split_whitespace())
            .args(board(self.arch).split_whitespace())
            .args(processor(self.arch).split(' '))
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

fn board(arch: Arch) -> &'static str {
    match arch {
        Arch::Amd64 => "-serial chardev:console -serial chardev:job -serial chardev:status",
        // It has only one serial port of its own.
        Arch::Arm64 => {
            "-machine virt -cpu cortex-a57 -device pci-serial,chardev=console
             -device pci-serial,chardev=job -device pci-serial,chardev=status"
        }
    }
}

fn processor(arch: Arch) -> &'static str {
    if arch == Arch::HOST && has_kvm() {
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
