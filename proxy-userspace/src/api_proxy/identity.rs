//! Who a caller is, by the subject of its certificate and the grants.

use hyper::{
    HeaderMap, StatusCode,
    header::{HeaderName, HeaderValue},
};
use x509_parser::x509::{AttributeTypeAndValue, X509Name};

use super::refusal::Refusal;
use crate::model::api_proxy::{Auth, BadName, Grant};

const USER: HeaderName = HeaderName::from_static("impersonate-user");
const GROUP: HeaderName = HeaderName::from_static("impersonate-group");

#[derive(Debug)]
pub struct Identity {
    pub user: String,
    pub groups: Vec<String>,
    /// The same, for the API server.
    pub headers: HeaderMap,
}

impl Identity {
    pub fn of(subject: &X509Name<'_>, auth: &Auth) -> Result<Self, Refusal> {
        let users = texts(subject.iter_common_name())?;
        let [user] = users[..] else {
            let count = users.len();
            return Err(unknown(format!("has {count} CN values, and needs one")));
        };
        Self::new(user, &texts(subject.iter_organization())?, auth)
    }

    fn new(user: &str, own: &[&str], auth: &Auth) -> Result<Self, Refusal> {
        // By the certificate's groups alone, so that one grant never leads to another.
        let applies = |grant: &&Grant| {
            grant.users.iter().any(|name| name == user)
                || grant
                    .groups
                    .iter()
                    .any(|group| own.contains(&group.as_str()))
        };
        let granted = auth.grants.iter().filter(applies);
        let granted = granted
            .flat_map(|grant| &grant.add_groups)
            .map(String::as_str);
        let mut identity = Self {
            user: user.to_owned(),
            groups: Vec::new(),
            headers: HeaderMap::new(),
        };
        identity.headers.insert(USER, header("user", user, auth)?);
        for group in own.iter().copied().chain(granted) {
            if !identity.groups.iter().any(|known| known == group) {
                identity
                    .headers
                    .append(GROUP, header("group", group, auth)?);
                identity.groups.push(group.to_owned());
            }
        }
        Ok(identity)
    }
}

fn texts<'a>(
    values: impl Iterator<Item = &'a AttributeTypeAndValue<'a>>,
) -> Result<Vec<&'a str>, Refusal> {
    let all = Result::from_iter(values.map(AttributeTypeAndValue::as_str));
    all.map_err(|_| unknown("has a name that is neither UTF-8 nor printable".into()))
}

fn header(kind: &str, name: &str, auth: &Auth) -> Result<HeaderValue, Refusal> {
    let value = || HeaderValue::from_bytes(name.as_bytes()).map_err(|_| BadName::Control);
    auth.check(name).and_then(|()| value()).map_err(|why| {
        let shown: String = name.chars().take(64).collect();
        match why {
            BadName::System => {
                Refusal::new(StatusCode::FORBIDDEN, format!("the {kind} {shown:?} {why}"))
            }
            _ => unknown(format!("names the {kind} {shown:?}, which {why}")),
        }
    })
}

fn unknown(why: String) -> Refusal {
    let why = format!("the client certificate {why}");
    Refusal::new(StatusCode::UNAUTHORIZED, why)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grant(users: &[&str], groups: &[&str], add_groups: &[&str]) -> Grant {
        let [users, groups, add_groups] = [users, groups, add_groups]
            .map(|names| names.iter().map(|&name| name.into()).collect());
        Grant {
            users,
            groups,
            add_groups,
        }
    }

    #[test]
    fn grants_add_groups_once_and_do_not_chain() {
        let auth = Auth {
            grants: vec![
                grant(&["u"], &[], &["by-user", "own"]),
                grant(&[], &["own"], &["by-group", "by-user"]),
                grant(&["own"], &["by-user", "u"], &["never"]),
            ],
            ..Auth::default()
        };
        let identity = Identity::new("u", &["own"], &auth).unwrap();
        assert_eq!(identity.groups, ["own", "by-user", "by-group"]);
        assert!(identity.headers.get_all(GROUP).iter().eq(&identity.groups));
    }

    #[test]
    fn a_system_name_passes_only_if_it_is_listed() {
        let auth = Auth {
            allow_system: vec!["system:monitoring".into()],
            ..Auth::default()
        };
        let code = |user, group| {
            Identity::new(user, &[group], &auth)
                .err()
                .map(|refusal| refusal.code)
        };
        assert_eq!(code("u", "system:monitoring"), None);
        assert_eq!(code("u", "system:masters"), Some(StatusCode::FORBIDDEN));
        assert_eq!(code("system:admin", "g"), Some(StatusCode::FORBIDDEN));
    }

    #[test]
    fn a_name_that_is_accepted_is_the_name_that_a_server_reads_from_its_header() {
        let parts = [
            "system:", "a", "é", ",", " ", "\t", "\r", "\n", "\0", "\u{85}", "\u{a0}",
        ];
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let count = random.usize(..5);
            let name = String::from_iter((0..count).map(|_| parts[random.usize(..parts.len())]));
            let Ok(identity) = Identity::new(&name, &[&name], &Auth::default()) else {
                continue;
            };
            for value in identity.headers.values() {
                let line = value.as_bytes().split(|byte| b"\r\n".contains(byte)).next();
                let read = line.unwrap().trim_ascii();
                assert!(
                    read == name.as_bytes() && !read.starts_with(b"system:"),
                    "{name:?}"
                );
            }
            accepted += 1;
        }
        assert!(accepted > 500, "only {accepted} names were accepted");
    }
}
