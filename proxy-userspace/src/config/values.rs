//! Numbers, ports, durations and words, as people write them.

use std::{num::NonZeroU32, ops::RangeInclusive, time::Duration};

use super::{Fault, error::quoted};
use crate::model::{
    Port, PortRange, Protocol,
    settings::{Limits, MAX_DURATION},
};

/// A whole number, also as `262_144`, or as the `1e+06` that Helm makes of a large one.
pub(super) fn number(text: &str, range: RangeInclusive<u32>) -> Result<u32, Fault> {
    let refuse = |what: &str| {
        let (least, most) = (range.start(), range.end());
        Fault::new(
            format!("{} {what}", quoted(text)),
            format!("write a whole number from {least} to {most} in plain digits"),
        )
    };
    let digits = text.strip_prefix('+').unwrap_or(text).replace('_', "");
    match digits.as_bytes() {
        [b'0', b'0'..=b'9', ..] => return Err(refuse("has a leading zero, which may mean octal")),
        [.., b'.' | b',', b'0'..=b'9', b'0'..=b'9', b'0'..=b'9'] => {
            return Err(refuse(
                "has a separator that may mean thousands or a fraction",
            ));
        }
        _ => {}
    }
    match digits.parse::<f64>() {
        Ok(value) if value.fract() == 0.0 => {
            let within = (f64::from(*range.start())..=f64::from(*range.end())).contains(&value);
            within
                .then_some(value as u32)
                .ok_or_else(|| refuse("is out of range"))
        }
        _ => Err(refuse("is not a whole number")),
    }
}

/// At least one, and at most what the largest table holds.
pub(super) fn flow_count(text: &str) -> Result<NonZeroU32, Fault> {
    let number = number(text, 1..=*Limits::FLOWS.end())?;
    Ok(NonZeroU32::MIN.saturating_add(number - 1))
}

pub(super) fn port(text: &str) -> Result<Port, Fault> {
    let number = number(text, 1..=u16::MAX.into())?;
    Ok(Port::MIN.saturating_add(number as u16 - 1))
}

pub(super) fn port_range(text: &str) -> Result<PortRange, Fault> {
    let (first, last) = text.split_once(['-', '\u{2013}']).unwrap_or((text, text));
    match (port(first.trim()), port(last.trim())) {
        (Ok(first), Ok(last)) if first <= last => Ok(PortRange { first, last }),
        _ => Err(Fault::new(
            format!("{} is not a range of ports", quoted(text)),
            "write two ports from 1 to 65535, the lower first, as in 20000-29999",
        )),
    }
}

pub(super) fn protocol(text: &str) -> Result<Protocol, Fault> {
    if text.eq_ignore_ascii_case("tcp") {
        Ok(Protocol::Tcp)
    } else if text.eq_ignore_ascii_case("udp") {
        Ok(Protocol::Udp)
    } else {
        let problem = format!("{} is not a protocol that is forwarded", quoted(text));
        Err(Fault::new(problem, "write TCP or UDP"))
    }
}

/// A duration, which may be zero.
pub(super) fn duration(text: &str) -> Result<Duration, Fault> {
    let refuse = |what: &str, cure: &str| Fault::new(format!("{} {what}", quoted(text)), cure);
    let too_long = || refuse("is over the limit of 30 days", "write 30d or less");
    if text.parse::<f64>().is_ok_and(f64::is_finite) {
        return Err(refuse("has no unit", "add one, as in 500ms, 90s, 5m or 3h"));
    }
    // No sane duration has such a number, and humantime panics on some sums of them.
    if text
        .split(|c: char| !c.is_ascii_digit())
        .any(|digits| digits.len() > 18)
    {
        return Err(too_long());
    }
    // No setting can be as long as a month, so `5M` is five minutes.
    match humantime::parse_duration(&text.to_lowercase()) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(too_long()),
        Err(_) => Err(refuse(
            "is not a duration",
            "write it as in 500ms, 90s, 1m30s or 3h",
        )),
    }
}

pub(super) fn positive_duration(text: &str) -> Result<Duration, Fault> {
    match duration(text)? {
        Duration::ZERO => Err(Fault::new(
            "zero is not allowed here",
            "write a longer time, or leave the key out for the default",
        )),
        duration => Ok(duration),
    }
}

pub(super) fn duration_or_never(text: &str) -> Result<Option<Duration>, Fault> {
    if text.eq_ignore_ascii_case("never") {
        Ok(None)
    } else {
        positive_duration(text).map(Some)
    }
}

/// A name that the kernel would give an interface.
pub(super) fn interface(text: &str) -> Result<String, Fault> {
    let forbidden = |c: char| matches!(c, '/' | ':' | '%') || c.is_whitespace() || c.is_control();
    if !(1..libc::IFNAMSIZ).contains(&text.len())
        || matches!(text, "." | "..")
        || text.contains(forbidden)
    {
        return Err(Fault::new(
            format!("{} cannot name an interface", quoted(text)),
            "write a name such as wg0: 1 to 15 bytes with no space, `/`, `:` or `%`",
        ));
    }
    Ok(text.to_owned())
}
