//! Protobuf bodies, through prost.

use prost::Message;

use crate::{Channel, Code, Method, Reply, Request, Server, Status};

impl Server {
    /// As [`Server::method`], with a protobuf message each way.
    ///
    /// ```
    /// use enara_rpc::{Channel, Config, Server};
    ///
    /// #[derive(Clone, PartialEq, prost::Message)]
    /// struct Number {
    ///     #[prost(uint64, tag = "1")]
    ///     value: u64,
    /// }
    ///
    /// let mut server = Server::bind("127.0.0.1:0", &Config::new())?;
    /// server.proto_method("double", |given: Number| Ok(Number { value: given.value * 2 }));
    /// let mut channel = Channel::open(server.address(), &Config::new())?;
    /// std::thread::spawn(move || server.run());
    ///
    /// let doubled: Number = channel.call_proto("double", &Number { value: 21 })?;
    /// assert_eq!(doubled.value, 42);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Panics
    /// As that does.
    #[track_caller]
    pub fn proto_method<In: Message + Default, Out: Message>(
        &mut self,
        name: &str,
        mut handler: impl FnMut(In) -> Result<Out, Status> + Send + 'static,
    ) -> &mut Self {
        self.method(name, move |request, reply| {
            let encoded = handler(request.decode()?)?.encode(reply);
            encoded.map_err(|error| Status::new(Code::Internal, error.to_string()))
        })
    }
}

impl Request<'_> {
    /// The body as a protobuf message.
    ///
    /// # Errors
    /// [`Code::InvalidArgument`], if it is not one.
    pub fn decode<M: Message + Default>(&self) -> Result<M, Status> {
        decode(self.body(), Code::InvalidArgument, "request")
    }
}

impl Reply<'_> {
    /// The body as a protobuf message.
    ///
    /// # Errors
    /// If the call failed, or [`Code::Internal`] if the body is not one.
    pub fn decode<M: Message + Default>(&self) -> Result<M, Status> {
        decode_reply(self.body()?)
    }
}

impl Channel {
    /// As [`Channel::call`], with a protobuf message each way.
    ///
    /// # Errors
    /// As for that, and [`Code::Internal`] if the reply is not the message expected.
    pub fn call_proto<'a, Out: Message + Default>(
        &mut self,
        method: impl Into<Method<'a>>,
        request: &impl Message,
    ) -> Result<Out, Status> {
        // Encoding fails only for lack of room, which a `Vec` always has.
        let call = self.start_with(method, |body| _ = request.encode(body))?;
        decode_reply(self.await_reply(call).body()?)
    }
}

#[cfg(feature = "tokio")]
impl crate::AsyncChannel {
    /// As [`AsyncChannel::call`](Self::call), with a protobuf message each way.
    ///
    /// # Errors
    /// As for that, and [`Code::Internal`] if the reply is not the message expected.
    pub async fn call_proto<'a, Out: Message + Default>(
        &self,
        method: impl Into<Method<'a>>,
        request: &impl Message,
    ) -> Result<Out, Status> {
        decode_reply(&self.call(method, &request.encode_to_vec()).await?)
    }
}

fn decode_reply<M: Message + Default>(body: &[u8]) -> Result<M, Status> {
    decode(body, Code::Internal, "reply")
}

fn decode<M: Message + Default>(body: &[u8], code: Code, what: &str) -> Result<M, Status> {
    M::decode(body).map_err(|error| {
        let remedy = "check that both ends have the same message types";
        Status::new(code, format!("the {what} is not the message expected ({error}): {remedy}"))
    })
}
