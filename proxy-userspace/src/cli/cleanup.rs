//! `outfall cleanup`

use std::process::ExitCode;

use super::output::{list, print};
use crate::datapath;

pub fn run() -> anyhow::Result<ExitCode> {
    let interfaces = datapath::cleanup()?;
    if interfaces.is_empty() {
        print("nothing of Outfall's is attached in this network namespace")?;
    } else {
        print(&format!("detached from {}", list(interfaces)))?;
    }
    Ok(ExitCode::SUCCESS)
}
