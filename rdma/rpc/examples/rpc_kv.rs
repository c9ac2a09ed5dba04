//! A key-value service in protobuf, on tokio. One call gets any number of keys.

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use enara_rpc::{AsyncChannel, Channel, Code, Config, Method, Server, Status};
use prost::Message;

/// A get is refused before its reply could take more memory than a body may have.
const MAX_REPLY: usize = 64 << 20;

const USAGE: &str = "usage: rpc_kv IP:PORT serve | put KEY VALUE | get KEY... [--rdma]";

#[derive(Message)]
struct Entry {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes, optional, tag = "2")]
    value: Option<Vec<u8>>,
}

#[derive(Message)]
struct Keys {
    #[prost(string, repeated, tag = "1")]
    keys: Vec<String>,
}

#[derive(Message)]
struct Entries {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Entry>,
}

fn listen(address: &str, config: &Config) -> Result<Server, enara_rpc::Error> {
    let store = Arc::new(Mutex::new(HashMap::<String, Vec<u8>>::new()));
    let (mut server, writer) = (Server::bind(address, config)?, store.clone());
    server.proto_method("kv.Put", move |Entry { key, value }| {
        let value = value.ok_or(Status::new(Code::InvalidArgument, "a put needs a value"))?;
        writer.lock().unwrap().insert(key, value);
        Ok(())
    });
    server.proto_method("kv.Get", move |Keys { keys }| {
        let store = store.lock().unwrap();
        if keys.iter().filter_map(|key| store.get(key)).map(Vec::len).sum::<usize>() > MAX_REPLY {
            return Err(Status::new(Code::ResourceExhausted, "ask for fewer keys at once"));
        }
        let entry = |key| Entry { value: store.get(&key).cloned(), key };
        Ok(Entries { entries: keys.into_iter().map(entry).collect() })
    });
    Ok(server)
}

async fn put(channel: &AsyncChannel, key: String, value: Vec<u8>) -> Result<(), Status> {
    channel.call_proto("kv.Put", &Entry { key, value: Some(value) }).await
}

async fn get(channel: &AsyncChannel, keys: Vec<String>) -> Result<Vec<Entry>, Status> {
    let method = Method::new("kv.Get").timeout(Duration::from_secs(20));
    channel.call_proto(method, &Keys { keys }).await.map(|Entries { entries }| entries)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let (switch, words): (Vec<_>, _) = std::env::args().skip(1).partition(|word| word == "--rdma");
    let config = Config::new().use_rdma(!switch.is_empty());
    let [address, action, rest @ ..] = &words[..] else { return Err(USAGE.into()) };
    let open = || Channel::open(address, &config).map(Channel::spawn);
    match (action.as_str(), rest) {
        ("serve", []) => {
            let mut server = listen(address, &config)?;
            server.fallback().inspect(|reason| println!("no RDMA: {reason}"));
            println!("listening on {} over {}", server.address(), server.transport());
            tokio::select! {
                outcome = server.serve() => outcome?,
                signal = tokio::signal::ctrl_c() => signal?,
            }
            server.stopper().stop(Duration::from_secs(5));
            server.serve().await?;
        }
        ("put", [key, value]) => put(&open()?, key.clone(), value.clone().into()).await?,
        ("get", keys) => {
            for Entry { key, value } in get(&open()?, keys.to_vec()).await? {
                println!(
                    "{key}: {}",
                    value.as_deref().map_or("(none)".into(), String::from_utf8_lossy)
                );
            }
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}
