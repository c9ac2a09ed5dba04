//! tokio's traits.

use std::io;

use enara_stream::Stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::net::{WINDOW, each, random_bytes, run};

#[test]
fn tasks_on_one_thread_echo_more_than_the_window() {
    each(|net| {
        let (mut listener, bytes) = (net.listener(), random_bytes(WINDOW + 300_000, 1));
        let (address, mut echoed) = (listener.local_addr(), Vec::new());
        let server = async {
            let (mut from, mut to) = tokio::io::split(listener.accept_async().await?);
            tokio::io::copy(&mut from, &mut to).await?;
            to.shutdown().await
        };
        let client = async {
            let stream = Stream::connect_async(address, &net.client).await?;
            let (mut from, mut to) = tokio::io::split(stream);
            let write = async { to.write_all(&bytes).await.and(to.shutdown().await) };
            tokio::try_join!(write, from.read_to_end(&mut echoed))?;
            io::Result::Ok(())
        };
        run(async { tokio::try_join!(server, client) }).unwrap();
        assert!(echoed == bytes);
    });
}
