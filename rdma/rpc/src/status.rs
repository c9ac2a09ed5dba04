//! Why a call failed.

use std::borrow::Cow;
use std::fmt;

macro_rules! codes {
    ($($(#[$doc:meta])+ $code:ident = $number:literal $name:literal,)+) => {
        /// The kind of a [`Status`]. They have the numbers of gRPC's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Code {
            $($(#[$doc])+ $code = $number,)+
        }

        impl Code {
            pub(crate) fn from_number(number: u8) -> Self {
                match number {
                    $($number => Self::$code,)+
                    _ => Self::Unknown,
                }
            }
        }

        impl fmt::Display for Code {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$code => $name),+ })
            }
        }
    };
}

codes! {
    /// The caller gave up.
    Cancelled = 1 "cancelled",
    /// No other code fits, or the peer's is not known here.
    Unknown = 2 "unknown",
    /// The request is wrong, whatever the state of the server.
    InvalidArgument = 3 "invalid argument",
    /// The call's time ran out.
    DeadlineExceeded = 4 "deadline exceeded",
    /// What was asked for does not exist.
    NotFound = 5 "not found",
    /// What was to be made exists.
    AlreadyExists = 6 "already exists",
    /// The caller may not do this.
    PermissionDenied = 7 "permission denied",
    /// A limit was reached, such as that on the size of a body.
    ResourceExhausted = 8 "resource exhausted",
    /// The server is not in the state that the call needs.
    FailedPrecondition = 9 "failed precondition",
    /// The call lost to another.
    Aborted = 10 "aborted",
    /// The call reached past the end of something.
    OutOfRange = 11 "out of range",
    /// The server has no such method.
    Unimplemented = 12 "unimplemented",
    /// The handler panicked, or gave no answer.
    Internal = 13 "internal",
    /// The server could not be reached, or the connection was lost.
    Unavailable = 14 "unavailable",
    /// Data is lost or corrupt.
    DataLoss = 15 "data loss",
    /// The caller has not shown who it is.
    Unauthenticated = 16 "unauthenticated",
}

/// The failure of a call: a code for programs, and a message for people.
///
/// ```
/// use enara_rpc::{Channel, Code, Config, Server, Status};
///
/// let mut server = Server::bind("127.0.0.1:0", &Config::new())?;
/// server.method("pay", |_, _| Err(Status::new(Code::FailedPrecondition, "there are no funds")));
/// let mut channel = Channel::open(server.address(), &Config::new())?;
/// std::thread::spawn(move || server.run());
///
/// let refused = channel.call("pay", b"").unwrap_err();
/// assert_eq!((refused.code(), refused.never_ran()), (Code::FailedPrecondition, false));
/// let misspelt = channel.call("pya", b"").unwrap_err();
/// assert_eq!((misspelt.code(), misspelt.never_ran()), (Code::Unimplemented, true));
/// # Ok::<(), enara_rpc::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{code}: {message}")]
pub struct Status {
    code: Code,
    message: Cow<'static, str>,
    never_ran: bool,
}

impl Status {
    /// A failure for a handler to return. The caller gets the first 4 KiB of the message.
    pub fn new(code: Code, message: impl Into<Cow<'static, str>>) -> Self {
        Self { code, message: message.into(), never_ran: false }
    }

    /// Its kind.
    pub fn code(&self) -> Code {
        self.code
    }

    /// What happened.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Whether it is certain that no handler saw the call, so that making it again cannot run it
    /// twice. A handler that passes such a status on has run, and its caller is told so.
    pub fn never_ran(&self) -> bool {
        self.never_ran
    }

    pub(crate) fn refusal(code: Code, message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(code, message).with_never_ran(true)
    }

    pub(crate) fn with_never_ran(self, never_ran: bool) -> Self {
        Self { never_ran, ..self }
    }

    /// `what` is the request or the reply, and `end` is the one whose limit it is over.
    #[cold]
    pub(crate) fn too_large(what: &str, len: usize, end: &str, limit: usize) -> Self {
        let message = format!(
            "the {what} has {len} bytes, and the {end} allows {limit}: send less, or raise `max_body` there"
        );
        Self::new(Code::ResourceExhausted, message)
    }

    #[cold]
    pub(crate) fn no_memory(cause: impl fmt::Display) -> Self {
        Self::new(Code::ResourceExhausted, format!("there is no memory for the body: {cause}"))
    }
}
