//! A port's events.

use std::ffi::{c_char, c_int};

use enara::{Event, ResetCause};

use crate::boundary::{Handle, c_string, errno, nanos, status, write_sized};
use crate::port::enara_port;

const ENARA_EVENT_OTHER: u32 = 0;
const ENARA_EVENT_LINK_UP: u32 = 1;
const ENARA_EVENT_LINK_DOWN: u32 = 2;
const ENARA_EVENT_RESET: u32 = 3;
const ENARA_EVENT_RESET_FAILED: u32 = 4;
const ENARA_EVENT_ADVISORY: u32 = 5;
const ENARA_EVENT_DEVICE_WARNING: u32 = 6;
const ENARA_EVENT_DEVICE_ERROR: u32 = 7;
const ENARA_EVENT_CLOSED: u32 = 8;

const ENARA_RESET_OTHER: i32 = 0;
const ENARA_RESET_REQUESTED: i32 = 1;
const ENARA_RESET_DEVICE_REQUEST: i32 = 2;
const ENARA_RESET_KEEP_ALIVE_LOST: i32 = 3;
const ENARA_RESET_ADMIN_TIMEOUT: i32 = 4;
const ENARA_RESET_FAILED_CHANGE: i32 = 5;
const ENARA_RESET_TX_STUCK: i32 = 6;
const ENARA_RESET_BAD_TX_ID: i32 = 7;
const ENARA_RESET_BAD_TX_COMPLETION: i32 = 8;
const ENARA_RESET_BAD_RX_ID: i32 = 9;
const ENARA_RESET_BAD_RX_COMPLETION: i32 = 10;
const ENARA_RESET_TOO_MANY_RX_BUFFERS: i32 = 11;
const ENARA_RESET_RX_STUCK: i32 = 12;

#[repr(C)]
struct enara_event {
    kind: u32,
    code: i32,
    gap_ns: u64,
    text: [c_char; 496],
}

#[unsafe(no_mangle)]
unsafe extern "C" fn enara_port_next_event(
    port: Handle<enara_port>,
    event: *mut enara_event,
    size: usize,
) -> c_int {
    status(|| {
        let port = port.get()?.0;
        // SAFETY: the contract.
        unsafe { write_sized(event, size, "event", || port.next_event().map(describe)) }
    })
}

fn describe(event: Event) -> enara_event {
    let (kind, code, gap_ns) = match &event {
        Event::LinkUp => (ENARA_EVENT_LINK_UP, 0, 0),
        Event::LinkDown => (ENARA_EVENT_LINK_DOWN, 0, 0),
        Event::Reset { cause, gap, .. } => (ENARA_EVENT_RESET, reset_code(*cause), nanos(*gap)),
        Event::ResetFailed(error) => (ENARA_EVENT_RESET_FAILED, -errno(error), 0),
        Event::Advisory { code, .. } => (ENARA_EVENT_ADVISORY, (*code).into(), 0),
        Event::DeviceWarning { .. } => (ENARA_EVENT_DEVICE_WARNING, 0, 0),
        Event::DeviceError { .. } => (ENARA_EVENT_DEVICE_ERROR, 0, 0),
        Event::Closed(error) => (ENARA_EVENT_CLOSED, -errno(error), 0),
        _ => (ENARA_EVENT_OTHER, 0, 0),
    };
    enara_event { kind, code, gap_ns, text: c_string(event) }
}

fn reset_code(cause: ResetCause) -> i32 {
    match cause {
        ResetCause::Requested => ENARA_RESET_REQUESTED,
        ResetCause::DeviceRequest => ENARA_RESET_DEVICE_REQUEST,
        ResetCause::KeepAliveLost => ENARA_RESET_KEEP_ALIVE_LOST,
        ResetCause::AdminTimeout => ENARA_RESET_ADMIN_TIMEOUT,
        ResetCause::FailedChange => ENARA_RESET_FAILED_CHANGE,
        ResetCause::TxStuck => ENARA_RESET_TX_STUCK,
        ResetCause::BadTxId => ENARA_RESET_BAD_TX_ID,
        ResetCause::BadTxCompletion => ENARA_RESET_BAD_TX_COMPLETION,
        ResetCause::BadRxId => ENARA_RESET_BAD_RX_ID,
        ResetCause::BadRxCompletion => ENARA_RESET_BAD_RX_COMPLETION,
        ResetCause::TooManyRxBuffers => ENARA_RESET_TOO_MANY_RX_BUFFERS,
        ResetCause::RxStuck => ENARA_RESET_RX_STUCK,
        _ => ENARA_RESET_OTHER,
    }
}
