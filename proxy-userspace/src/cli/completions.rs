//! `outfall completions`

use std::process::ExitCode;

use clap_complete::Shell;

use super::{command, output::print, program};

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // A shell completes a file's name, and the plugin's has a dash.
    let (file, mut script) = (program().replace(' ', "-"), Vec::new());
    clap_complete::generate(args.shell, &mut command(), file, &mut script);
    print(String::from_utf8(script)?.trim_end())?;
    Ok(ExitCode::SUCCESS)
}
