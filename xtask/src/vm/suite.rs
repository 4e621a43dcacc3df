//! Which of the lab's scenarios depend on the kernel.

/// Modules that test userspace or the lab itself, or need a second build. Any other, also a new
/// one, runs in the VM.
const USERSPACE: &[&str] = &[
    "api_proxy::",
    "floating::bgp::",
    "floating::crowd::",
    "floating::keys::",
    "floating::trials::",
    "floating::versions::",
    "floating::webhook::",
    "harness::",
    "benchmark::",
    "proxy::",
    "markers::",
    "names::",
    "networks::failover::",
    "overload::many_services::",
    "rolling::",
    "service_proxies::",
    "soak::",
    "socket_lb::",
    "host_connections::release::",
    "hot_restart::release::",
    "hot_restart::versions::",
    "witness::",
];
/// Scenarios of those modules in which the datapath resets connections.
const RESETS: [&str; 2] = ["both_ends_are_reset", "close_idle_after_resets"];

/// From a test binary's `--list`: the names to run, and those left out for want of TCX.
pub fn choose<'a>(
    listing: &'a str,
    filter: Option<&str>,
    has_tcx: bool,
) -> (Vec<&'a str>, Vec<&'a str>) {
    listing
        .lines()
        .filter_map(|line| line.strip_suffix(": test"))
        .filter(|name| {
            !USERSPACE.iter().any(|module| name.starts_with(module))
                || RESETS.iter().any(|part| name.contains(part))
        })
        .filter(|name| name.contains(filter.unwrap_or_default()))
        .partition(|name| has_tcx || !name.contains("tcx"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LISTING: &str = "hooks::by_tcx: test\nhooks::by_clsact: test\nproxy::reload: test\n\
                           proxy::both_ends_are_reset: test\n\n4 tests, 0 benchmarks";

    #[test]
    fn userspace_stays_out_and_tcx_is_set_aside_where_there_is_none() {
        let (names, left_out) = choose(LISTING, None, false);
        assert_eq!(names, ["hooks::by_clsact", "proxy::both_ends_are_reset"]);
        assert_eq!(left_out, ["hooks::by_tcx"]);
    }

    #[test]
    fn a_filter_narrows_the_suite_and_never_widens_it() {
        assert_eq!(choose(LISTING, Some("tcx"), true).0, ["hooks::by_tcx"]);
        assert!(choose(LISTING, Some("reload"), true).0.is_empty());
    }
}
