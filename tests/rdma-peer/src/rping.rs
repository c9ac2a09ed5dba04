//! `rping`: the server reads the client's text from one region, and writes it back to another.
//!
//! The client names each region in a message, and the server answers each when it is done with it.

use enara_rdma::{Domain, RemoteRegion, Request, Rights};

use crate::link::Link;
use crate::{Args, Outcome, ensure};

const MESSAGE: usize = 16;

pub fn run(mut link: Link, args: &Args) -> Outcome {
    if args.serve {
        return (0..args.rounds).try_for_each(|round| echo(&mut link, round));
    }
    (0..args.rounds).try_for_each(|round| ping(&mut link, round, args.size))?;
    link.endpoint.close(link.qp);
    Ok(())
}

fn ping(link: &mut Link, round: u32, size: usize) -> Outcome {
    // The server writes up to the first zero.
    let letters = (round as usize..).map(|at| b'a' + (at % 23) as u8);
    let text: Vec<u8> = letters.take(size - 1).chain([0]).collect();
    let (source, sink) = (link.endpoint.alloc_from(&text)?, link.endpoint.alloc(size)?);
    let source = link.endpoint.expose(Domain::default(), source.freeze())?;
    let sink = link.endpoint.register(Domain::default(), sink, Rights::WRITE)?;
    for region in [source.remote(), sink.remote()] {
        let (address, key) = (region.address().to_be_bytes(), region.key().to_be_bytes());
        link.send(&[&address[..], &key, &(size as u32).to_be_bytes()].concat())?;
        ensure(link.receive()?.len == MESSAGE, "length of a go-ahead")?;
    }
    let mut echoed = vec![0; size];
    sink.read_at(0, &mut echoed)?;
    ensure(echoed == text, "echo")
}

fn echo(link: &mut Link, round: u32) -> Outcome {
    let source = named_region(link)?;
    let buffer = link.endpoint.alloc(source.len() as usize)?;
    link.post(Request::read(buffer, source))?;
    let text = link.finish()?.into_buffer().ok_or("a read lost its buffer")?;
    ensure(text.starts_with(format!("rdma-ping-{round}: ").as_bytes()), "text")?;
    link.send(&[0; MESSAGE])?;
    let sink = named_region(link)?;
    link.post(Request::write(text, sink).unsignalled())?;
    link.send(&[0; MESSAGE])
}

fn named_region(link: &mut Link) -> Outcome<RemoteRegion> {
    let fields = u128::from_be_bytes(link.receive()?.bytes[..].try_into()?);
    Ok(RemoteRegion::new((fields >> 64) as u64, (fields as u32).into(), (fields >> 32) as u32))
}
