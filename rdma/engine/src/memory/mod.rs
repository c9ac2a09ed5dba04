//! Registered memory.
//!
//! | Type | The program sees | The peer may |
//! |---|---|---|
//! | [`Buffer`] | `&mut [u8]` | nothing |
//! | [`Frozen`] | `&[u8]`, shared | read, through an [`Exposure`] |
//! | [`Region`] | copies and atomic words, never a slice | whatever its [`Rights`] say |
//! | [`External`] | its own allocation | the same |

mod buffer;
mod device;
mod external;
mod keys;
mod memory_windows;
mod payload;
mod pool;
mod region;
mod rights;
mod window;
mod words;

pub use buffer::{Buffer, Frozen};
pub(crate) use buffer::{Piece, Slab, Span};
pub(crate) use device::DeviceKey;
pub(crate) use external::Extent;
pub use external::{External, Loan};
pub use keys::MrAttributes;
pub(crate) use keys::{Accessor, Keys, Memory};
pub use memory_windows::{MwBind, MwType};
pub use payload::{Payload, Sink};
pub(crate) use pool::Pool;
pub use region::{Exposure, Region};
pub use rights::Rights;
pub(crate) use window::Window;
pub(crate) use words::Words;
