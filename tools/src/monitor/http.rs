//! Serves the metrics to Prometheus.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread;
use std::time::Duration;

use tiny_http::{Header, Request, Response, Server};

use super::{metrics, survey};
use crate::failure::Failure;
use crate::output::progress;
use crate::stop::Stop;

/// An address and a port, or a port alone, which is then on the loopback.
pub fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    let port = text.trim_start_matches("localhost").trim_start_matches(':').parse();
    (text.parse().or(port.map(|port| (Ipv4Addr::LOCALHOST, port).into())))
        .map_err(|_| "expected a port such as 9464, or IP:PORT")
}

/// Returns how many requests came before `stop`.
pub fn serve(address: SocketAddr, pid: Option<u32>, stop: &Stop) -> Result<u64, Failure> {
    let server = Server::http(address).map_err(|error| {
        Failure::new(format!("cannot listen on {address} ({error}): choose another with --listen"))
    })?;
    progress(format_args!("listening on http://{}/metrics", server.server_addr()));
    let mut requests = 0;
    while !stop.requested() {
        if let Some(request) = server.recv_timeout(Duration::from_millis(50))? {
            requests += 1;
            thread::Builder::new().spawn(move || answer(request, pid))?; // Its reader may be slow.
        }
    }
    Ok(requests)
}

fn answer(request: Request, pid: Option<u32>) {
    let refusal = |status, text| Response::from_string(text + "\n").with_status_code(status);
    let response = match request.url().split('?').next() {
        Some("/" | "/metrics") => scrape(pid).unwrap_or_else(|it| refusal(503, it.message)),
        _ => refusal(404, "the metrics are at /metrics".to_owned()),
    };
    let _ = request.respond(response);
}

fn scrape(pid: Option<u32>) -> Result<Response<std::io::Cursor<Vec<u8>>>, Failure> {
    let response = Response::from_data(metrics::encode(&survey(pid)?)?);
    let header = Header::from_bytes("Content-Type", metrics::CONTENT_TYPE);
    Ok(header.into_iter().fold(response, Response::with_header))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_alone_is_on_the_loopback() {
        for text in ["9464", ":9464", "localhost:9464", " 127.0.0.1:9464"] {
            assert_eq!(address(text).unwrap().to_string(), "127.0.0.1:9464");
        }
        assert!(address("[::]:9464").unwrap().ip().is_unspecified());
        assert!(address("example:9464").is_err());
    }
}
