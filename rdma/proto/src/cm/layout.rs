//! The layouts of the CM's messages (IBTA 12.6), with rdma_cm's IP header (IBTA annex A11).

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    ACCEPT_DATA, MESSAGE_SIZE, REJECT_DATA, REQUEST_DATA, SIDR_REPLY_DATA, SIDR_REQUEST_DATA,
};

pub(super) const BODY: usize = 232;

macro_rules! layouts {
    ($($(#[$doc:meta])* struct $name:ident: $size:tt { $($(#[$field_doc:meta])* $field:ident: $type:ty,)+ })+) => {$(
        $(#[$doc])*
        #[derive(FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(super) struct $name { $($(#[$field_doc])* pub $field: $type,)+ }
        const _: () = assert!(size_of::<$name>() == $size);
    )+};
}

layouts! {
    /// A management datagram.
    struct Datagram: MESSAGE_SIZE {
        /// The base version, class, class version and method.
        kind: [u8; 4],
        status: U32,
        transaction: U64,
        attribute: U16,
        reserved: [u8; 6],
        body: [u8; BODY],
    }

    struct Request: BODY {
        local_id: U32,
        reserved: U32,
        service_id: U64,
        guid: U64,
        reserved_and_queue_key: U64,
        /// The QPN, then the responder resources in the low byte.
        qp_and_reads_served: U32,
        /// In the low byte.
        initiator_depth: U32,
        /// The low byte is the receiver's response time (5 bits), the service (2) and flow control.
        service: U32,
        /// The first PSN, the sender's response time (5 bits) and the retry count (3).
        psn_and_retries: U32,
        partition: U16,
        /// The path MTU (4 bits), a reserved one, and the RNR retry count (3).
        mtu_and_rnr_retries: u8,
        /// How often the sender repeats a message (4 bits), whether it has an SRQ (1), and flags.
        cm_retries: u8,
        path: Path,
        alternate_path: [u8; 44],
        ip: IpHeader,
        data: [u8; REQUEST_DATA],
    }

    struct Path: 44 {
        lids: U32,
        local_gid: [u8; 16],
        remote_gid: [u8; 16],
        flow_label_and_rate: U32,
        traffic_class: u8,
        hop_limit: u8,
        /// In the high four bits.
        service_level: u8,
        /// In the high five bits.
        ack_timeout: u8,
    }

    /// What `rdma_cm` puts first in a request's private data. IPv4 addresses are in the last four bytes.
    struct IpHeader: 36 {
        version: u8,
        /// In the high four bits.
        ip_version: u8,
        source_port: U16,
        source: [u8; 16],
        destination: [u8; 16],
    }

    struct Accept: BODY {
        ids: [U32; 2],
        queue_key: U32,
        /// This and the PSN are in the high 24 bits.
        qp: U32,
        reserved: U32,
        psn: U32,
        responder_resources: u8,
        initiator_depth: u8,
        /// The high five bits are how long the sender may delay an ACK, and the lowest is flow control.
        ack_delay: u8,
        /// In the high three bits. The next says whether the sender has an SRQ.
        rnr_retries: u8,
        guid: U64,
        data: [u8; ACCEPT_DATA],
    }

    struct Reject: BODY {
        ids: [U32; 2],
        /// The high two bits say which message is rejected.
        about: u8,
        /// In the high seven bits.
        detail_len: u8,
        reason: U16,
        detail: [u8; 72],
        data: [u8; REJECT_DATA],
    }

    struct SidrRequest: BODY {
        id: U32,
        partition: U16,
        reserved: U16,
        service_id: U64,
        ip: IpHeader,
        data: [u8; SIDR_REQUEST_DATA],
    }

    struct SidrReply: BODY {
        /// The request's.
        id: U32,
        status: u8,
        detail_len: u8,
        reserved: U16,
        /// In the high 24 bits.
        qp: U32,
        service_id: U64,
        queue_key: U32,
        detail: [u8; 72],
        data: [u8; SIDR_REPLY_DATA],
    }

    /// Every other message: the sender's id and the receiver's, and at most one word more.
    struct Plain: BODY {
        ids: [U32; 2],
        word: U32,
        rest: [u8; 220],
    }
}
