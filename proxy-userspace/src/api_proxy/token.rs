//! The proxy's own token, and the ones that callers show.

use hyper::{
    HeaderMap,
    header::{AUTHORIZATION, HeaderValue},
};

/// The `Authorization` header for the token in this file.
pub fn bearer(file: &[u8]) -> Result<HeaderValue, String> {
    let token = file.trim_ascii();
    let is_word = !token.is_empty() && token.iter().all(u8::is_ascii_graphic);
    let header = HeaderValue::from_bytes(&[b"Bearer ", token].concat()).ok();
    let mut header =
        (header.filter(|_| is_word)).ok_or("it must hold one token and nothing else")?;
    header.set_sensitive(true);
    Ok(header)
}

/// Whether the API server will read a token from these headers, and so answer 401 if it is bad.
pub fn is_shown(headers: &HeaderMap) -> bool {
    let value = headers
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok());
    let mut words = value.unwrap_or_default().trim().split(' ');
    words
        .next()
        .is_some_and(|scheme| scheme.eq_ignore_ascii_case("bearer"))
        && words.next().is_some_and(|token| !token.is_empty())
}

/// Whether `new` is only the start of a token like `last`.
///
/// A service account's token is a JWT: a header that names the key, claims and a signature, with
/// dots between them. All signatures by one key are of one length.
pub fn is_cut_short(new: &[u8], last: &[u8]) -> bool {
    /// `{"` in base64.
    const JWT_START: &[u8] = b"eyJ";
    /// ES256's, in base64. Kubernetes makes none shorter.
    const SHORTEST_SIGNATURE: usize = 86;
    let [new, last] = [new, last].map(<[u8]>::trim_ascii);
    if new.len() < last.len() && last.starts_with(new) {
        return true;
    }
    let [parts, last_parts] =
        [new, last].map(|token| Vec::from_iter(token.split(|byte| *byte == b'.')));
    match (&parts[..], &last_parts[..]) {
        _ if !new.starts_with(JWT_START) => false,
        ([key, _, signature], [last_key, _, whole]) if key == last_key => {
            signature.len() < whole.len()
        }
        ([_, _, signature], [_, _, whole]) => signature.len() < whole.len().min(SHORTEST_SIGNATURE),
        ([_] | [_, _], [_, _, _]) => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_start_of_the_next_token_is_cut_short_and_no_whole_token_is() {
        let jwt = |key: &str, claims: &str, signature: &str| {
            format!("eyJ{key}.eyJ{claims}.{signature}").into_bytes()
        };
        let last = jwt("rsa", "earlier", &"a".repeat(342));
        let next = jwt("rsa", "late", &"b".repeat(342));
        assert!((0..next.len()).all(|end| is_cut_short(&next[..end], &last)));
        let by_another_key = jwt("ec", "late", &"c".repeat(86));
        for whole in [&next[..], &last, &by_another_key, b"opaque\n"] {
            assert!(!is_cut_short(whole, &last));
        }
    }

    #[test]
    fn only_a_bearer_header_with_a_token_shows_one() {
        let shown = ["bearer a", "Bearer", "Bearer  a", "Basic a"].map(|value| {
            is_shown(&HeaderMap::from_iter([(
                AUTHORIZATION,
                value.parse().unwrap(),
            )]))
        });
        assert_eq!(shown, [true, false, false, false]);
    }
}
