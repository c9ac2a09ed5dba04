//! `--streams FILE`: streams in TOML.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use toml::{Spanned, Value};

use super::spec::{MAX_STREAMS, Spec};
use crate::bounded;
use crate::failure::Failure;
use crate::output::printable;

const VERSION: i64 = 1;
const MAX_BYTES: u64 = 1 << 20;
const LAYOUT: &str = "start each stream with [[stream]], and write a key on each line with its text \
                      in quotes, as in rate = \"10kpps\"";

#[derive(Deserialize)]
struct Header {
    version: Option<Spanned<Value>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: Option<Value>,
    #[serde(default)]
    stream: Vec<Spanned<BTreeMap<Spanned<String>, Value>>>,
}

/// Reads at least one stream. A pipe may stall for `timeout`.
pub fn read(path: &Path, timeout: Duration) -> Result<Vec<Spec>, Failure> {
    let text =
        bounded::load_text(path, MAX_BYTES, timeout).map_err(|it| Failure::usage(it.message))?;
    let line_ends: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
    let place = |span: Range<usize>| {
        let line = line_ends.partition_point(|&end| end < span.start) + 1;
        format!("{}, line {line}", path.display())
    };
    let refuse = |span, why: &str| Failure::usage(format!("{}: {why}", place(span)));
    let not_toml = |error: toml::de::Error| {
        let why = printable(error.message().trim());
        refuse(error.span().unwrap_or_default(), &format!("{why:.200}: {LAYOUT}"))
    };

    let Header { version } = toml::from_str(&text).map_err(not_toml)?;
    if let Some(version) = version.filter(|it| it.get_ref().as_integer() != Some(VERSION)) {
        let why = format!("this release reads version = {VERSION}: write that, or upgrade enara");
        return Err(refuse(version.span(), &why));
    }
    let File { stream: tables, .. } = toml::from_str(&text).map_err(not_toml)?;
    if tables.is_empty() {
        return Err(refuse(0..0, &format!("there is no stream: {LAYOUT}")));
    } else if let Some(extra) = tables.get(MAX_STREAMS) {
        let why = format!("there are over {MAX_STREAMS} streams: join some, with ranges");
        return Err(refuse(extra.span(), &why));
    }

    let stream = |table: &Spanned<BTreeMap<Spanned<String>, Value>>| {
        let mut spec = Spec { place: Some(place(table.span())), ..Spec::default() };
        let mut entries: Vec<_> = table.get_ref().iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        for (key, value) in entries {
            let text = match value {
                Value::String(text) => Ok(text.clone()),
                Value::Integer(number) => Ok(number.to_string()),
                Value::Float(number) => Ok(number.to_string()),
                _ => Err("expected a number or text in quotes; a range is \"64-128\"".to_owned()),
            };
            text.and_then(|text| spec.set(key.get_ref(), &text, Some(place(key.span()))))
                .map_err(|why| refuse(key.span(), &why))?;
        }
        Ok(spec)
    };
    tables.iter().map(stream).collect()
}
