//! Short messages and stored encodings. The first byte picks the parser.

use enara_fuzz::Input;
use enara_monitor::protocol::{self, Reply, Request};
use enara_rdma::{QpAddress, RemoteRegion};
use serde_json::Value;

use crate::host::record::Record;
use crate::monitor::{View, metrics, request};
use crate::rdma::params::TestParams;
use crate::tcp::protocol::{Answer, Mode};

const REPLY: &str = include_str!("../fixtures/monitor-reply-1.json");
const RECORD: &str = include_str!("../fixtures/bind-record-1.json");

pub fn run(mut input: Input<'_>) {
    match input.u8() % 8 {
        0 => http(input.0),
        1 => monitor(input.0),
        2 => monitor(&mutated_json(REPLY, input)),
        3 => bind_record(input.0),
        4 => bind_record(&mutated_json(RECORD, input)),
        5 => params(input.0),
        _ => addresses(input.0),
    }
}

/// The verdict on a request does not depend on how TCP cut it.
fn http(bytes: &[u8]) {
    let verdict = |len| request::parse(&bytes[..len]).map(|request| request.refusal);
    if let Some(early) = verdict(bytes.len() / 2) {
        assert_eq!(Some(early), verdict(bytes.len()));
    }
}

fn monitor(line: &[u8]) {
    if let Ok(request) = protocol::decode::<Request>(line) {
        let encoded = protocol::encode(&request);
        assert_eq!(protocol::encode(&protocol::decode::<Request>(&encoded).unwrap()), encoded);
    }
    if let Ok(Reply::Stats(snapshot)) = protocol::decode(line) {
        let first = View::new(vec![*snapshot.clone()], None);
        let second = View::new(vec![*snapshot.clone()], Some(&first));
        std::hint::black_box((first.to_string(), second.to_string()));
        // No name of a program, device or counter can add a line of its own.
        let text = metrics::encode(&[*snapshot]).unwrap();
        assert!(
            text.lines().all(|line| line.starts_with("enara_") || line.starts_with("# ")),
            "{text}"
        );
    }
}

fn bind_record(bytes: &[u8]) {
    let Ok(record) = serde_json::from_slice::<Record>(bytes) else { return };
    if let Some(interface) = &record.interface {
        std::hint::black_box((interface.gateways(), interface.routable_addresses()));
    }
    serde_json::to_vec(&record).unwrap();
}

fn params(bytes: &[u8]) {
    if let Ok(mode) = Mode::from_hello(bytes) {
        assert_eq!(mode.hello(), bytes);
    }
    if let Some(Answer::Refused(reason)) = Answer::parse(bytes) {
        assert!(!reason.contains(char::is_control), "{reason:?}");
    }
    if let Ok(params) = TestParams::from_bytes(bytes) {
        assert_eq!(TestParams::from_bytes(&params.to_bytes()), Ok(params));
        assert!(params.memory() >= params.size);
    }
}

fn addresses(bytes: &[u8]) {
    if let Ok(region) = RemoteRegion::from_bytes(bytes) {
        assert!(bytes.starts_with(&region.to_bytes()));
        assert_eq!(region.slice(region.len() / 2..).unwrap().len(), region.len().div_ceil(2));
    }
    if let Ok(address) = QpAddress::from_bytes(bytes) {
        assert!(bytes.starts_with(&address.to_bytes()));
    }
}

/// A good document with a few values changed. Text in hex is changed as the bytes that it spells.
fn mutated_json(document: &str, mut input: Input<'_>) -> Vec<u8> {
    let mut document: Value = serde_json::from_str(document).unwrap();
    for _ in 0..4 {
        let Some(choice) = input.step() else { break };
        let mut all = leaves(&mut document);
        let leaf = all.swap_remove(usize::from(choice) % all.len());
        *leaf = match leaf.as_str().map(hex::decode) {
            Some(Ok(mut bytes)) if !bytes.is_empty() => {
                input.mutate(&mut bytes);
                hex::encode(bytes).into()
            }
            Some(_) => String::from_utf8_lossy(input.bytes()).into(),
            None => (u64::MAX >> (input.u8() % 64)).into(),
        };
    }
    serde_json::to_vec(&document).unwrap()
}

fn leaves(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().flat_map(leaves).collect(),
        Value::Object(fields) => fields.values_mut().flat_map(leaves).collect(),
        leaf => vec![leaf],
    }
}
