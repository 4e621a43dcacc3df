//! Reads from a DNS answer the addresses that the question's name leads to.

use std::{
    collections::{BTreeSet, HashMap},
    fmt::Write,
    net::IpAddr,
};

use hickory_resolver::proto::{
    op::{Header, Query},
    rr::{
        DNSClass, Name, RData, Record, RecordType,
        rdata::{
            HTTPS,
            svcb::{SVCB, SvcParamValue},
        },
    },
    serialize::binary::{BinDecodable, BinDecoder, DecodeError},
};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Answer {
    /// The question's name and its aliases, in lower case and with no trailing dot.
    pub names: BTreeSet<String>,
    pub addresses: BTreeSet<IpAddr>,
    /// The longest of the records on the way, in seconds.
    pub ttl: u32,
    /// How many of the message's bytes this accounts for. That is all of them, unless the server
    /// has truncated it within a record.
    pub len: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error(transparent)]
    Malformed(#[from] DecodeError),
    #[error("it has records and no question")]
    NoQuestion,
}

pub fn read(message: &[u8]) -> Result<Answer, Unreadable> {
    let mut decoder = BinDecoder::new(message);
    let Header { metadata, counts } = Header::read(&mut decoder)?;
    let mut pending = Vec::new();
    for _ in 0..counts.queries {
        pending.push(Query::read(&mut decoder)?.name);
    }

    let mut answer = Answer {
        len: message.len(),
        ..Answer::default()
    };
    // Names compare and hash without case.
    let mut by_owner: HashMap<Name, Vec<(u32, RData)>> = HashMap::new();
    let sections = [counts.answers, counts.authorities, counts.additionals];
    for _ in 0..sections.map(u32::from).iter().sum() {
        let start = decoder.index();
        match record(&mut decoder) {
            Ok(Some(Record {
                name, ttl, data, ..
            })) => by_owner.entry(name).or_default().push((ttl, data)),
            Ok(None) => {}
            Err(_) if metadata.truncation => {
                answer.len = start;
                break;
            }
            Err(error) => return Err(error.into()),
        }
    }
    if pending.is_empty() && !by_owner.is_empty() {
        return Err(Unreadable::NoQuestion);
    }

    while let Some(name) = pending.pop() {
        answer.names.insert(text(&name));
        for (ttl, data) in by_owner.remove(&name).unwrap_or_default() {
            answer.ttl = answer.ttl.max(ttl);
            match data {
                RData::CNAME(alias) => pending.push(alias.0),
                RData::SVCB(service) | RData::HTTPS(HTTPS(service)) => {
                    answer.addresses.extend(hints(&service));
                }
                // A socket that dials a mapped address sends IPv4.
                data => (answer.addresses).extend(data.ip_addr().map(|ip| ip.to_canonical())),
            }
        }
    }
    Ok(answer)
}

/// Skips a record that cannot lead to an address, so that an odd one holds up no answer.
fn record(decoder: &mut BinDecoder<'_>) -> Result<Option<Record>, DecodeError> {
    use RecordType::{A, AAAA, CNAME, HTTPS, SVCB};
    let mut again = decoder.clone(decoder.index() as u16);
    Name::read(decoder)?;
    let kind = RecordType::from(decoder.read_u16()?.unverified());
    let class = DNSClass::from(decoder.read_u16()?.unverified());
    let _ttl = decoder.read_u32()?;
    let len = decoder.read_u16()?.unverified();
    decoder.read_slice(len.into())?;
    let matters = class == DNSClass::IN && matches!(kind, A | AAAA | CNAME | HTTPS | SVCB);
    matters.then(|| Record::read(&mut again)).transpose()
}

fn hints(service: &SVCB) -> Vec<IpAddr> {
    let mut addresses = Vec::new();
    for (_, value) in &service.svc_params {
        match value {
            SvcParamValue::Ipv4Hint(hint) => {
                addresses.extend(hint.0.iter().map(|record| IpAddr::V4(record.0)));
            }
            SvcParamValue::Ipv6Hint(hint) => {
                addresses.extend(hint.0.iter().map(|record| record.0.to_canonical()));
            }
            _ => {}
        }
    }
    addresses
}

/// A label may hold any byte. Escaped, a dot in one cannot pass for the end of a label.
fn text(name: &Name) -> String {
    let mut text = String::new();
    for label in name {
        if !text.is_empty() {
            text.push('.');
        }
        for byte in label {
            if byte.is_ascii_alphanumeric() || b"-_".contains(byte) {
                text.push(byte.to_ascii_lowercase().into());
            } else {
                let _ = write!(text, "\\{byte:03}");
            }
        }
    }
    text
}
