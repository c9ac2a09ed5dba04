//! Sends messages back and forth over a reliable queue pair, between two models.
//!
//! On a network, each end would call `Endpoint::open` with `udp` or its card instead.

use std::error::Error;
use std::thread;
use std::time::{Duration, Instant};

use enara::{Moderation, Port};
use enara_rdma::{Config, Endpoint, Event, Operation, QpOptions, Request};

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

const ROUNDS: u64 = 1000;

fn main() -> Outcome {
    let (near, far) =
        Port::open_model_pair("model", enara::Config::new().interrupts(Moderation::Off))?;
    let mut server = Endpoint::on_port(&far, Config::new().address("192.0.2.2/24".parse()?))?;
    let mut client = Endpoint::on_port(&near, Config::new().address("192.0.2.1/24".parse()?))?;
    let address = server.listen("192.0.2.2:7471".parse()?)?;
    let server = thread::spawn(move || pong(server));

    let (qp, start) = (client.connect(address, &QpOptions::new(), b"")?, Instant::now());
    let mut inbox = client.alloc(8)?;
    for round in 0..ROUNDS {
        let ping = client.alloc_from(&round.to_be_bytes())?;
        // Both buffers are the endpoint's now. An unsignalled one goes back to the pool by itself.
        client.post_receive(qp, inbox)?;
        client.post(qp, Request::send(ping).unsignalled())?;
        inbox = loop {
            if let Event::Completed(done) = next(&mut client)? {
                done.outcome()?;
                break done.into_buffer().ok_or("a receive returns its buffer")?;
            }
        };
        assert_eq!(*inbox, round.to_be_bytes());
    }
    println!("{ROUNDS} round trips between two models took {:.1?}", start.elapsed());
    drop(client); // That tells the server.
    server.join().map_err(|_| "the server panicked")?
}

/// Sends each message back in the buffer that it came in, until the client leaves.
fn pong(mut server: Endpoint) -> Outcome {
    loop {
        let qp = match next(&mut server)? {
            Event::Incoming(incoming) => server.accept(incoming, &QpOptions::new(), b"")?,
            Event::Completed(done) if done.operation() == Operation::Receive => {
                let (Ok(()), Some(qp)) = (done.outcome(), done.qp()) else { continue };
                server.post(qp, Request::send(done.into_payload()).unsignalled())?;
                qp
            }
            Event::Closed { .. } => return Ok(()),
            _ => continue,
        };
        let inbox = server.alloc(8)?;
        server.post_receive(qp, inbox)?;
    }
}

fn next(endpoint: &mut Endpoint) -> Outcome<Event> {
    Ok(endpoint.wait(Duration::from_secs(30))?.ok_or("the other end fell silent")?)
}

#[test]
fn every_ping_comes_back() -> Outcome {
    main()
}
