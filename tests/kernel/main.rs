//! Checks of the library against Linux's own stack, which is the peer in this very process.
//!
//! They make interfaces, so they are no part of `cargo test`: the lab runs each by name, in a new
//! network namespace. With no name this lists them.

mod filter;
mod hints;
mod multicast;
mod rig;
mod tcp;
mod xdp;

macro_rules! checks {
    ($($module:ident::$check:ident,)+) => {
        [$((concat!(stringify!($module), "::", stringify!($check)), $module::$check as fn()),)+]
    };
}

fn main() {
    let checks = checks![
        xdp::datagrams_of_every_size_come_back,
        xdp::the_interfaces_queues_are_shared_out,
        xdp::a_sleeper_wakes_for_a_frame_a_close_and_a_removal,
        xdp::a_poller_learns_of_a_removal_and_outlasts_a_link_that_goes_down,
        xdp::every_buffer_comes_home,
        xdp::a_poller_with_no_frames_waiting_keeps_no_buffer_from_the_kernel,
        xdp::foreign_packets_and_chains_are_copied,
        xdp::what_stands_in_the_way_is_named,
        xdp::the_default_route_and_ssh_are_not_taken_unless_forced,
        filter::only_the_listed_ports_are_taken,
        multicast::a_snooping_bridge_learns_keeps_and_forgets_our_groups,
        multicast::the_kernels_fragments_and_broadcasts_are_delivered,
        multicast::the_kernel_receives_our_multicasts_and_broadcasts,
        hints::a_native_port_has_the_drivers_hash,
        hints::without_hints_a_frame_has_no_hash,
        tcp::fifty_connections_on_each_of_four_queues,
        tcp::a_transfer_survives_drops_and_a_reset,
        tcp::the_kernel_dials_us,
        tcp::a_shared_interface_dials_from_its_listed_ports,
        tcp::a_veths_peer_may_leave_segmentation_to_us,
    ];
    let Some(wanted) = std::env::args().nth(1) else {
        return checks.iter().for_each(|(name, _)| println!("{name}"));
    };
    rig::require_empty_namespace();
    let (_, check) = checks.iter().find(|(name, _)| *name == wanted).expect("no such check");
    check();
}
