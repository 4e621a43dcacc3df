//! What may become of a packet.

use std::net::SocketAddr;

use etherparse::LaxIpSlice;
use outfall_tests::raw::Verdict;
use proptest::{prelude::*, test_runner::TestCaseResult};

use super::reading::{Checksum, Reading};

#[derive(Debug)]
pub enum Outcome {
    Passed,
    Dropped,
    /// Dropped, with a RST or an ICMP error for the sender.
    Answered,
    Translated(Reading),
}

pub fn check_outcome(sent: &[u8], verdict: Verdict, out: &[u8]) -> Result<Outcome, TestCaseError> {
    match verdict {
        Verdict::Pass => {
            prop_assert_eq!(sent, out, "a packet that passed was changed");
            return Ok(Outcome::Passed);
        }
        Verdict::Drop => return Ok(Outcome::Dropped),
        Verdict::Redirect => {}
    }
    let after =
        Reading::of(out).map_err(|why| TestCaseError::fail(format!("unreadable: {why}")))?;
    let before = Reading::of(&without_repeated_hop_by_hop(sent))
        .map_err(|why| TestCaseError::fail(format!("acted on an unreadable packet: {why}")))?;
    if after.to == before.from {
        answer(sent, &before, &after)?;
        return Ok(Outcome::Answered);
    }
    prop_assert!(
        after.header_is_good || !before.header_is_good,
        "a bad IP checksum"
    );
    prop_assert!(
        !after.has_extras,
        "options or extension headers were passed on"
    );
    prop_assert!(
        after.ttl > 0 && (after.ttl < before.ttl || before.is_icmp()),
        "the TTL"
    );
    if before.is_icmp() {
        prop_assert!(before.is_icmp_error() && after.is_icmp_error());
    } else {
        prop_assert_eq!(
            (
                before.protocol,
                before.offset,
                before.more,
                before.payload()
            ),
            (after.protocol, after.offset, after.more, after.payload())
        );
    }
    if !before.is_fragment() {
        checksum_carries_over(&before, &after)?;
    }
    Ok(Outcome::Translated(after))
}

/// etherparse refuses a hop-by-hop header that is not the first. The proxy strips it wherever it
/// is, so it is read as the destination options header, which has the same form.
fn without_repeated_hop_by_hop(packet: &[u8]) -> Vec<u8> {
    let mut packet = packet.to_vec();
    let (mut kind_at, mut start) = (6, 40);
    while packet[0] >> 4 == 6 && start + 8 <= packet.len() && [0, 43, 60].contains(&packet[kind_at])
    {
        if packet[kind_at] == 0 {
            packet[kind_at] = 60;
        }
        (kind_at, start) = (start, start + 8 + 8 * usize::from(packet[start + 1]));
    }
    packet
}

/// Damage on the way to the proxy must stay visible to the receiver, and none may be added.
pub fn checksum_carries_over(before: &Reading, after: &Reading) -> TestCaseResult {
    let allowed: &[Checksum] = match before.checksum() {
        Checksum::Good => &[Checksum::Good],
        Checksum::Bad => &[Checksum::Bad],
        Checksum::Absent => &[Checksum::Good, Checksum::Absent],
    };
    let (came, left) = (before.checksum(), after.checksum());
    prop_assert!(
        allowed.contains(&left),
        "a checksum came {came:?} and left {left:?}"
    );
    Ok(())
}

fn answer(sent: &[u8], before: &Reading, reply: &Reading) -> TestCaseResult {
    prop_assert!(
        reply.header_is_good && reply.checksum() == Checksum::Good,
        "a bad reply"
    );
    prop_assert!(!before.is_icmp_error(), "an error was answered");
    prop_assert_eq!(before.offset, 0, "a later fragment was answered");
    prop_assert_eq!(reply.from, before.to);
    if let Some(reset) = reply.tcp() {
        prop_assert!(reset.rst() && before.tcp().is_some_and(|tcp| !tcp.rst()));
        let (from, to) = before.ends();
        prop_assert_eq!(reply.ends(), (to, from));
    } else {
        prop_assert!(reply.is_icmp_error());
        // The proxy may have taken options away before it met the fault.
        let quote = &reply.body[8..];
        prop_assert!(
            sent.starts_with(quote) || quoted_ends(reply) == Some(before.ends()),
            "a wrong quote"
        );
    }
    Ok(())
}

/// Source and destination of the packet that an ICMP error quotes, if its header is sound.
pub fn quoted_ends(error: &Reading) -> Option<(SocketAddr, SocketAddr)> {
    let (ip, _) = LaxIpSlice::from_slice(&error.body[8..]).ok()?;
    if let LaxIpSlice::Ipv4(ip) = &ip {
        let header = ip.header().to_header();
        (header.header_checksum == header.calc_header_checksum()).then_some(())?;
    }
    let &[a, b, c, d] = ip.payload().payload.first_chunk()?;
    Some((
        (ip.source_addr(), u16::from_be_bytes([a, b])).into(),
        (ip.destination_addr(), u16::from_be_bytes([c, d])).into(),
    ))
}
