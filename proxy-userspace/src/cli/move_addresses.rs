//! `outfall move`

use std::{net::IpAddr, process::ExitCode};

use hyper::Method;

use super::{
    client::{Gateway, block_on},
    output::{list, print_as},
};
use crate::model::{floating::FloatingStatus, status::MoveQuery};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    gateway: Gateway,
    /// The next owner, by its address in floating.members [default: the owner's choice]
    #[arg(long, value_name = "MEMBER", value_parser = MoveQuery::parse_member)]
    to: Option<IpAddr>,
    /// Print the `floating` part of the status as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let path = MoveQuery { to: args.to }.path();
    let status: FloatingStatus = block_on(args.gateway.hold(Method::POST, &path))?;
    print_as(args.json, &status, |status| {
        let (owner, addresses) = (list(status.owner), list(&status.addresses));
        format!("{owner} now owns {addresses}")
    })?;
    Ok(ExitCode::SUCCESS)
}
