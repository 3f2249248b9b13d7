//! Decodes a file and splits it into YAML documents, within limits on size and depth.

use std::borrow::Cow;

use serde::de::DeserializeOwned;

use crate::problem::Problem;

/// The largest manifest file. 10,000 peers take about 2 MiB.
pub const MAX_BYTES: usize = 32 << 20;

/// Why a whole file cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the file is larger than the limit of {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("the file is neither UTF-8 nor UTF-16 text")]
    Encoding,
    #[error("{0}")]
    Syntax(String),
    #[error("document {number}: {problem}")]
    Document { number: usize, problem: Problem },
}

/// The YAML documents of a text, or its JSON.
pub fn documents<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Error> {
    let options = serde_saphyr::options! {
        // A snippet of the file in an error could show a key.
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_documents: 200_000,
            max_events: 8_000_000,
            max_nodes: 4_000_000,
            max_depth: 64,
            max_recorded_anchor_events: 100_000,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| Error::Syntax(error.to_string().replace(char::is_control, " ")))
}

/// PowerShell's `>` writes UTF-16, and Windows editors start UTF-8 with a byte order mark.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Error> {
    if bytes.len() > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    let utf16 = |body: &[u8], unit: fn([u8; 2]) -> u16| match body.as_chunks() {
        (pairs, []) => char::decode_utf16(pairs.iter().copied().map(unit))
            .collect::<Result<Cow<'_, str>, _>>()
            .map_err(|_| Error::Encoding),
        _ => Err(Error::Encoding),
    };
    match bytes {
        [0xff, 0xfe, body @ ..] => utf16(body, u16::from_le_bytes),
        [0xfe, 0xff, body @ ..] => utf16(body, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, body @ ..] | body => {
            str::from_utf8(body).map(Cow::Borrowed).map_err(|_| Error::Encoding)
        }
    }
}
