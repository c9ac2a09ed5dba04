//! An echo server and its client. `--rdma` is all that moves either from TCP to RDMA, on
//! the device that `ENARA_DEVICE` names or else on a card.

use std::error::Error;
use std::time::Instant;

use enara_rpc::{Channel, Config, Server};

const USAGE: &str = "usage: rpc_echo serve|call IP:PORT [--rdma]";
const CALLS: u32 = 1000;

fn main() -> Result<(), Box<dyn Error>> {
    let (switch, words): (Vec<_>, _) = std::env::args().skip(1).partition(|word| word == "--rdma");
    let config = Config::new().use_rdma(!switch.is_empty());
    match &words[..] {
        [role, address] if role == "serve" => Ok(listen(address, &config)?.run()?),
        [role, address] if role == "call" => call(address, &config),
        _ => Err(USAGE.into()),
    }
}

fn listen(address: &str, config: &Config) -> Result<Server, Box<dyn Error>> {
    let mut server = Server::bind(address, config)?;
    server.method("echo", |request, reply| {
        reply.extend_from_slice(request.body());
        Ok(())
    });
    server.fallback().inspect(|reason| println!("no RDMA: {reason}"));
    println!("listening on {} over {}", server.address(), server.transport());
    Ok(server)
}

fn call(address: &str, config: &Config) -> Result<(), Box<dyn Error>> {
    let mut channel = Channel::open(address, config)?;
    assert_eq!(channel.call("echo", b"hello")?, b"hello");
    channel.fallback().inspect(|reason| println!("no RDMA: {reason}"));
    channel.transport().inspect(|transport| println!("connected over {transport}"));

    let start = Instant::now();
    for nth in 0..CALLS {
        assert_eq!(channel.call("echo", &nth.to_be_bytes())?, nth.to_be_bytes());
    }
    println!("{CALLS} calls took {:.1?} each", start.elapsed() / CALLS);
    Ok(())
}
