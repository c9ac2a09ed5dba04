//! What tonic needs of a transport.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper_util::rt::TokioIo;
use tonic::transport::Uri;
use tonic::transport::server::{Connected, TcpConnectInfo};

use crate::config::Config;
use crate::listener::Listener;
use crate::stream::Stream;
use crate::task::cooperate;

/// Connects a tonic channel to a [`Listener`], and again whenever the connection is lost.
///
/// ```no_run
/// use enara_stream::{Config, Connector};
/// use tonic::transport::Endpoint;
///
/// # async fn example() -> Result<(), tonic::transport::Error> {
/// let channel = Endpoint::from_static("http://192.0.2.2:50051")
///     .connect_with_connector(Connector::new(&Config::new()))
///     .await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Connector(Config);

impl Connector {
    /// A connector with these settings.
    #[must_use]
    pub fn new(config: &Config) -> Self {
        Self(config.clone())
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let config = self.0.clone();
        Box::pin(async move {
            let Some(host) = uri.host() else {
                let message = format!("`{uri}` has no host: give one as in http://192.0.2.2:50051");
                return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
            };
            let usual = if uri.scheme_str() == Some("https") { 443 } else { 80 };
            let address = (host.trim_matches(['[', ']']), uri.port_u16().unwrap_or(usual));
            Stream::connect_async(address, &config).await.map(TokioIo::new)
        })
    }
}

/// The clients, for tonic's `serve_with_incoming`. They end only if the device is gone, since tonic
/// would retry an error for ever.
impl futures_core::Stream for Listener {
    type Item = io::Result<Stream>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        cooperate(cx, |waker| self.poll_accept(waker))
            .map_err(|error| tracing::error!(%error, "a listener has ended"))
            .map(|client| client.ok().map(Ok))
    }
}

/// The addresses are given as TCP's, so that a request's `remote_addr` keeps working.
impl Connected for Stream {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        TcpConnectInfo { local_addr: Some(self.local_addr()), remote_addr: Some(self.peer_addr()) }
    }
}
