//! The processors that Outfall is built for.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];
    pub const HOST: Self = if cfg!(target_arch = "aarch64") {
        Self::Arm64
    } else {
        Self::Amd64
    };

    /// Its name in images and in Debian.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// Its name in target triples and in qemu.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// Reads it from the program's ELF header.
    pub fn of_program(program: &Path) -> Result<Self> {
        let mut header = Vec::new();
        File::open(program)
            .and_then(|file| file.take(20).read_to_end(&mut header))
            .with_context(|| format!("cannot read {}", program.display()))?;
        match header[..] {
            [0x7f, b'E', b'L', b'F', .., 62, 0] => Ok(Self::Amd64),
            [0x7f, b'E', b'L', b'F', .., 183, 0] => Ok(Self::Arm64),
            _ => bail!("{} is no program for amd64 or arm64", program.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_tells_its_processor_and_another_file_is_refused() {
        let this = std::env::current_exe().unwrap();
        assert_eq!(Arch::of_program(&this).unwrap(), Arch::HOST);
        let refusal = Arch::of_program(&crate::shell::workspace().join("Cargo.toml")).unwrap_err();
        assert!(refusal.to_string().contains("no program"), "{refusal}");
    }
}
