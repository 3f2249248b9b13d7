//! What the portal takes from a provider's claims.

use serde_json::{Map, Value};

use super::config::Oidc;

pub type Claims = Map<String, Value>;

/// Why a sign-in fails. The page has a text for each, so nothing from the request is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Failure {
    /// The provider cannot be reached, or its answer is not valid.
    Provider,
    /// The provider has not let the person in.
    Denied,
    /// This browser has not begun this sign-in, or did so too long ago.
    Expired,
    Unverified,
    TooManyGroups,
    /// The person's devices could not be renewed.
    Cluster,
}

/// Whether the ID token has all that is needed. Some providers give the rest only as user info.
pub fn are_complete(claims: &Claims, settings: &Oidc) -> bool {
    ["email", &settings.email_verified_claim, &settings.groups_claim]
        .iter()
        .all(|name| claims.contains_key(*name))
}

/// Adds what the ID token lacks. A verification counts only for the address that came with it.
pub fn complete(mut token: Claims, user_info: Claims, settings: &Oidc) -> Claims {
    let is_same_address = token.get("email").is_none_or(|own| user_info.get("email") == Some(own));
    if !token.contains_key("email") {
        token.remove(&settings.email_verified_claim);
    }
    for (name, value) in user_info {
        if is_same_address || name != settings.email_verified_claim {
            token.entry(name).or_insert(value);
        }
    }
    token
}

/// The verified email address in lower case, and the groups.
pub fn identify(claims: &Claims, settings: &Oidc) -> Result<(String, Vec<String>), Failure> {
    let is_verified = match claims.get(&settings.email_verified_claim) {
        Some(Value::String(text)) => text == "true" || text == "1",
        other => other == Some(&Value::Bool(true)),
    };
    // Outside ASCII, two addresses can have the same lower case.
    let is_address = |text: &&str| {
        text.len() <= 254 && text.contains('@') && text.chars().all(|c| c.is_ascii_graphic())
    };
    let email =
        claims.get("email").and_then(Value::as_str).filter(is_address).filter(|_| is_verified);
    let email = email.ok_or(Failure::Unverified)?.to_lowercase();
    let groups = match claims.get(&settings.groups_claim) {
        Some(Value::Array(all)) => {
            all.iter().filter_map(Value::as_str).map(str::to_owned).collect()
        }
        Some(Value::String(only)) => vec![only.clone()],
        // Entra ID sends only a reference past 200 groups. Taking that for none would end all access.
        _ if claims
            .get("_claim_names")
            .is_some_and(|names| names.get(&settings.groups_claim).is_some()) =>
        {
            return Err(Failure::TooManyGroups);
        }
        _ => Vec::new(),
    };
    Ok((email, groups))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn person(token: Value, user_info: Value) -> Result<(String, Vec<String>), Failure> {
        let [token, user_info] = [token, user_info].map(|one| serde_json::from_value(one).unwrap());
        identify(&complete(token, user_info, &Oidc::default()), &Oidc::default())
    }

    #[test]
    fn only_a_verified_address_identifies_a_person() {
        let with = |email: &str, verified: Value| {
            person(json!({"email": email, "email_verified": verified}), json!({}))
        };
        assert_eq!(
            with("Ada@Example.com", json!(true)),
            Ok(("ada@example.com".to_owned(), vec![]))
        );
        assert!(with("ada@example.com", json!("true")).is_ok());
        for verified in [json!(false), json!("false"), json!(null), json!([true])] {
            assert_eq!(with("ada@example.com", verified), Err(Failure::Unverified));
        }
        for email in ["", "ada", "ada@example.com\nx", "\u{212a}im@example.com"] {
            assert_eq!(with(email, json!(true)), Err(Failure::Unverified));
        }
    }

    #[test]
    fn user_info_fills_in_the_token_but_verifies_only_its_own_address() {
        let info =
            json!({"email": "ada@example.com", "email_verified": true, "groups": ["staff", 7]});
        assert_eq!(person(json!({"email": "ada@example.com"}), info.clone()).unwrap().1, ["staff"]);
        assert_eq!(
            person(json!({"groups": "example.com"}), info.clone()).unwrap().1,
            ["example.com"]
        );
        assert_eq!(person(json!({"email": "root@example.com"}), info), Err(Failure::Unverified));
        let unverified = json!({"email": "root@example.com"});
        assert_eq!(person(json!({"email_verified": true}), unverified), Err(Failure::Unverified));
    }

    #[test]
    fn groups_that_did_not_fit_into_the_token_are_not_taken_for_none() {
        let token =
            json!({"email": "a@b", "email_verified": true, "_claim_names": {"groups": "src1"}});
        assert_eq!(person(token, json!({})), Err(Failure::TooManyGroups));
    }
}
