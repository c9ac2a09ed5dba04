//! The scripts that do not apply, and those that either TCP does not pass.

/// Parts of the names of scripts that are about something that we do not have.
pub const INAPPLICABLE: &[&str] = &[
    // Extensions of the protocol.
    "accecn",
    "fastopen",
    "synack_rto_max",
    "md5",
    "urg_ptr",
    // Linux's own calls, flags and options.
    "_eor_",
    "_inq_",
    "nagle",
    "sendfile",
    "splice",
    "syscall_bad_arg",
    "tcp_info",
    "timestamping",
    "zerocopy",
    // Its accounting of socket memory.
    "blocking-write",
    "ooo-before-and-after-accept",
    "ooo_rcv_mss",
    "rcv_big_endseq",
    "rcv_wnd_shrink",
    // Its queueing disciplines.
    "slow-start-fq",
    "user-timeout-probe",
];

/// Scripts that Linux itself may fail, and the only line at which it may.
pub const LINUX_FAULTS: &[(&str, usize)] = &[
    // 7.3.8 has these scripts, and still takes a SYN-ACK's MSS from the path's MTU.
    ("advmss_pmtu_ipv4", 52),
    ("advmss_pmtu_ipv6", 52),
    // 7.3.0 does not retransmit here, and 7.3.8 does.
    ("bidir_fast_retransmit_nosack", 42),
];

/// A script, the line where we first differ, and why that is right too.
pub const DIFFERENCES: &[(&str, usize, &str)] = &[
    ("advmss_pmtu_ipv4", 58, PATH_MTU),
    ("advmss_pmtu_ipv6", 58, PATH_MTU),
    ("close_close-remote-fin-then-close", 36, PROBE),
    ("close_no_rst", 26, "RFC 2883 section 4 has a D-SACK for the data that came twice"),
    (
        "fast_recovery_prr-ss-ack-below-snd_una-cubic",
        32,
        "By RFC 8985 this ACK shows the last segment lost too, so PRR sends no extra one",
    ),
    ("rcv_zero_wnd_fin", 24, "RFC 9293 trims data beyond the window, which Linux here accepts"),
    ("slow_start_slow-start-after-idle", 36, "As with Linux's sysctl off, idling keeps the window"),
    ("syncookies_ip4_9k", 31, "Our cookie can stand for a jumbo MSS, and Linux's for IPv4 cannot"),
    ("user_timeout_user_timeout", 25, PROBE),
];

const PATH_MTU: &str = "Each connection finds the path's MTU itself, so no report outlives one";
const PROBE: &str = "A loss probe repeats the FIN after two round trips and 2 ms";
