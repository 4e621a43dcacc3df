//! Checks that this machine and namespace can run the data plane. It attaches nothing.

mod node;

use serde::Serialize;

use super::{
    Options, Plan,
    error::{Doing, Error},
    hooks,
    kernel::{Control, Framing, Object, Size},
    local_clients,
    network::{Destination, Link, LinkAddress, Netlink, NoRoute},
    privileges, source_ports,
};

const OLDEST_KERNEL: (u32, u32) = (6, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Failed,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub detail: String,
    pub cure: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, detail: impl ToString) -> Self {
        Self {
            check,
            level: Level::Ok,
            detail: detail.to_string(),
            cure: None,
        }
    }

    fn failed(check: &'static str, detail: impl ToString, cure: impl ToString) -> Self {
        Self {
            level: Level::Failed,
            cure: Some(cure.to_string()),
            ..Self::ok(check, detail)
        }
    }

    fn warning(check: &'static str, detail: impl ToString, cure: impl ToString) -> Self {
        Self {
            level: Level::Warning,
            ..Self::failed(check, detail, cure)
        }
    }
}

pub fn diagnose(options: &Options, plan: Option<&Plan>) -> Vec<Finding> {
    let mut findings = vec![kernel()];
    let privileged = privileges::require();
    findings.push(match &privileged {
        Ok(()) => Finding::ok(
            "capabilities",
            privileges::NEEDED
                .map(|(capability, _)| capability.to_string())
                .join(", "),
        ),
        Err(Error::Capabilities(names)) => Finding::failed(
            "capabilities",
            format!("missing {names}"),
            "run as root, or add them to the container's securityContext.capabilities",
        ),
        Err(error) => Finding::failed("capabilities", error, "allow capget in the seccomp profile"),
    });
    if privileged.is_ok() {
        findings.push(programs());
    }
    match Netlink::open()
        .and_then(|mut netlink| Ok((netlink.links()?, netlink.addresses()?, netlink)))
    {
        Ok((mut links, assigned, mut netlink)) => {
            if options.host_network {
                let served =
                    local_clients::served_addresses(&mut netlink, options, &mut links, &assigned);
                findings.extend(node::findings(
                    plan,
                    &served.unwrap_or_default(),
                    &links,
                    &assigned,
                ));
            }
            findings.extend(interfaces(
                options,
                &links,
                privileged.is_ok().then_some(&mut netlink),
            ));
            findings.extend(
                plan.into_iter()
                    .flat_map(|plan| routes(plan, options, &links, &assigned, &mut netlink)),
            );
        }
        Err(error) => findings.push(Finding::failed(
            "interfaces",
            error,
            "allow netlink sockets in the seccomp profile",
        )),
    }
    findings.push(ports(plan.unwrap_or(&Plan::default())));
    findings
}

fn kernel() -> Finding {
    let release = match nix::sys::utsname::uname().doing("read the kernel's version") {
        Ok(name) => name.release().to_string_lossy().into_owned(),
        Err(error) => {
            return Finding::failed("kernel", error, "allow uname in the seccomp profile");
        }
    };
    let mut numbers = release
        .split(['.', '-'])
        .map(|part| part.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST_KERNEL {
        Finding::ok("kernel", format!("Linux {release}"))
    } else {
        Finding::warning(
            "kernel",
            format!("Linux {release} is older than any that is tested"),
            "use Linux 6.1 or later",
        )
    }
}

fn programs() -> Finding {
    match Object::create(Size::LEAST).and_then(|mut object| {
        Control::load(&mut object)?;
        object.load_forwarder(Framing::Ethernet)?;
        object.load_egress(Framing::Ethernet)
    }) {
        Ok(_) => Finding::ok(
            "programs",
            format!(
                "they load, and attach by {}",
                if *hooks::HAS_TCX { "TCX" } else { "clsact" }
            ),
        ),
        Err(error) => Finding::failed(
            "programs",
            error,
            "use Linux 6.1 or later with CONFIG_BPF_JIT, outside a user namespace, and allow bpf in the seccomp profile",
        ),
    }
}

fn interfaces(
    options: &Options,
    links: &[Link],
    mut netlink: Option<&mut Netlink>,
) -> Vec<Finding> {
    let missing = options
        .interfaces
        .iter()
        .filter(|name| links.iter().all(|link| link.name != **name));
    let mut findings: Vec<Finding> = missing
        .map(|name| {
            Finding::warning(
                "interfaces",
                format!("{name} does not exist"),
                "correct --interface, unless it appears later",
            )
        })
        .collect();
    let covered: Vec<&Link> = links.iter().filter(|link| options.covers(link)).collect();
    if !covered.iter().any(|link| link.running) {
        findings.push(Finding::failed(
            "interfaces",
            "none to attach to is up",
            "bring one up, or name one with --interface",
        ));
    }
    for link in covered.into_iter().filter(|link| link.running) {
        let filters = netlink
            .as_mut()
            .and_then(|netlink| hooks::list(netlink, link).ok())
            .unwrap_or_default();
        let names: Vec<&str> = filters.iter().map(|filter| filter.name.as_str()).collect();
        let hooked = if names.is_empty() {
            String::new()
        } else {
            format!(", filters: {}", names.join(", "))
        };
        findings.push(Finding::ok(
            "interfaces",
            format!("{} is up, MTU {}{hooked}", link.name, link.mtu),
        ));
    }
    findings
}

fn routes(
    plan: &Plan,
    options: &Options,
    links: &[Link],
    assigned: &[LinkAddress],
    netlink: &mut Netlink,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for planned in &plan.services {
        let name = &planned.service.name;
        if let Err(cause) = &planned.addresses {
            findings.push(Finding::failed(
                "routes",
                format!("{name}: {cause}"),
                "correct the target, or the resolver",
            ));
        }
        for address in planned.addresses.iter().flatten() {
            let to = Destination::of(
                &planned.service,
                *address,
                assigned,
                plan.floating.is_some(),
            );
            findings.push(match to.and_then(|to| netlink.route(&to, links)) {
                Ok(route) if options.covers(&route.link) => Finding::ok(
                    "routes",
                    format!(
                        "{name}: {address} by {}, from {}",
                        route.link.name, route.source
                    ),
                ),
                Ok(route) => Finding::failed(
                    "routes",
                    format!("{name}: {address} lies behind {}", route.link.name),
                    format!("add --interface {}", route.link.name),
                ),
                Err(cause @ NoRoute::SourceFamily(_)) => {
                    Finding::warning("routes", format!("{name}: {cause}"), cure(&cause))
                }
                Err(cause) => Finding::failed("routes", format!("{name}: {cause}"), cure(&cause)),
            });
        }
    }
    findings
}

fn cure(cause: &NoRoute) -> &'static str {
    match cause {
        NoRoute::Interface(_) => "bring the interface up",
        NoRoute::Refused(..) => "add a route, or correct the target",
        NoRoute::Own(_) => "name a target outside the proxy",
        NoRoute::Source(_) => "give the proxy an address of the target's family",
        NoRoute::SourceAbsent(_) => "add the address to an interface, or correct sourceAddress",
        NoRoute::SourceFamily(_) => "add one to sourceAddress, or that address stays unused",
    }
}

fn ports(plan: &Plan) -> Finding {
    let ephemeral = source_ports::ephemeral();
    let pool = source_ports::choose(plan, &ephemeral);
    let listen = plan
        .services
        .iter()
        .flat_map(|planned| &planned.service.ports)
        .map(|port| port.listen_port.get());
    if pool.is_empty() {
        Finding::failed(
            "ports",
            "every source port is a listen port",
            "widen limits.sourcePorts",
        )
    } else if let Some(port) = listen
        .chain(pool.iter().copied())
        .find(|port| ephemeral.contains(port))
    {
        let detail = format!("this namespace's own sockets may also draw port {port}");
        let cure = format!(
            "keep listen and source ports outside {}-{}, or narrow net.ipv4.ip_local_port_range",
            ephemeral.start(),
            ephemeral.end()
        );
        Finding::warning("ports", detail, cure)
    } else {
        Finding::ok(
            "ports",
            format!(
                "{} source ports for each target address and port",
                pool.len()
            ),
        )
    }
}
