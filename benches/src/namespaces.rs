//! A client and a server: pinned threads, each in a network namespace of its own.

use std::io;
use std::process::Command;
use std::sync::mpsc::{RecvError, channel};
use std::thread;

use anyhow::{Context, Result, bail, ensure};

use crate::cpu;
use crate::report::Report;

/// Runs both, connected by `pairs` veth pairs named from `veth0`, which start down. `stop` is
/// called when the client ends, and must end the server.
pub fn run(
    pairs: usize,
    client: impl FnOnce() -> Result<Report> + Send,
    server: impl FnOnce() -> Result<()> + Send,
    stop: impl FnOnce(),
) -> Result<Report> {
    let ((tell_client, from_server), (tell_server, from_client)) = (channel(), channel());
    ensure!(cpu::CORES.len() >= 2, "this needs 2 cores");
    thread::scope(|scope| {
        let server = scope.spawn(move || {
            tell_client.send(enter_namespace(1)?)?;
            from_client.recv()?;
            server()
        });
        let client = scope.spawn(move || {
            enter_namespace(0)?;
            link_to(from_server.recv()?, pairs)?;
            tell_server.send(())?;
            client()
        });
        let report = client.join();
        stop();
        match (report, server.join()) {
            // Prefer the server's error, unless it only says that the client went away.
            (Ok(_), Ok(Err(cause))) if !cause.is::<RecvError>() => Err(cause),
            (Ok(report), Ok(_)) => report,
            _ => bail!("a thread panicked"),
        }
    })
}

/// Pins this thread and moves it to a new network namespace. It returns the thread's id.
#[expect(unsafe_code, reason = "the standard library has no namespaces")]
fn enter_namespace(nth_core: usize) -> Result<i32> {
    cpu::pin(nth_core)?;
    // SAFETY: neither call touches memory, and open sockets stay open.
    let (status, thread) = unsafe { (libc::unshare(libc::CLONE_NEWNET), libc::gettid()) };
    let error = io::Error::last_os_error();
    ensure!(status == 0, "cannot make a network namespace ({error}): run as root");
    Ok(thread)
}

fn link_to(thread: i32, pairs: usize) -> Result<()> {
    let pair = |n| ip(&format!("link add veth{n} type veth peer name veth{n} netns {thread}"));
    (0..pairs).try_for_each(pair)
}

pub fn ip(arguments: &str) -> Result<()> {
    tool("ip", arguments)
}

/// Runs a program in this thread's namespace.
pub fn tool(name: &str, arguments: &str) -> Result<()> {
    let output = Command::new(name).args(arguments.split_whitespace()).output();
    let output = output.with_context(|| format!("cannot run {name}"))?;
    let cause = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{name} {arguments}` failed: {cause}");
    Ok(())
}
