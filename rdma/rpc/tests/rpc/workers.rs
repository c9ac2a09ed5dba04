//! One server on several cores.

use std::net::SocketAddr;

use enara::model::Model;
use enara::{Moderation, Port};
use enara_rdma::Endpoint;
use enara_rpc::{Channel, ErrorKind, Server};

use crate::net::{CLIENT, Net, SERVER, long_timeouts, named};
use crate::service::Running;

fn start(net: &Net, count: usize) -> Vec<Running> {
    let workers = Server::bind_workers(net.any_port(), &net.config(SERVER), count).unwrap();
    workers.into_iter().map(Running::new).collect()
}

fn call_once(mut channel: Channel) {
    assert_eq!(channel.call("echo", b"hello").unwrap(), b"hello");
}

#[test]
fn clients_of_one_address_go_to_each_worker_in_turn() {
    for device in ["udp", "tcp"] {
        let net = Net::loopback([device; 2]);
        let workers = start(&net, 3);
        (0..6).for_each(|_| call_once(net.channel(workers[0].address)));
        assert_eq!(workers.iter().map(|it| it.service.runs()).collect::<Vec<_>>(), [2; 3]);
    }
}

#[test]
fn the_first_worker_serves_the_clients_of_one_that_has_gone() {
    for device in ["udp", "tcp"] {
        let net = Net::loopback([device; 2]);
        let first = start(&net, 2).swap_remove(0);
        (0..4).for_each(|_| call_once(net.channel(first.address)));
        assert_eq!(first.service.runs(), 4);
    }
}

#[test]
fn another_server_on_the_port_of_a_worker_gets_none_of_its_calls() {
    for device in ["udp", "tcp"] {
        let net = Net::loopback([device; 2]);
        let mut workers = start(&net, 2);
        let address = workers.pop().unwrap().address;
        let stranger = Running::new(Server::bind(address, &net.config(SERVER)).unwrap());
        (0..4).for_each(|_| call_once(net.channel(workers[0].address)));
        assert_eq!((workers[0].service.runs(), stranger.service.runs()), (4, 0));
    }
}

#[test]
fn workers_that_cannot_be_had_are_an_error_with_a_remedy() {
    let net = Net::loopback(["tcp"; 2]);
    for (port, config, count, remedy) in [
        (0, named("tcp"), 0, "1 to 1024"),
        (0, named("tcp"), usize::MAX, "1 to 1024"),
        (65_534, named("tcp"), 3, "1 to 2"),
        (0, net.one_endpoint(CLIENT), 2, "on_each_queue"),
    ] {
        let error = Server::bind_workers((net.ips[SERVER], port), &config, count).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(remedy), "{error}");
    }
}

#[test]
fn a_server_on_each_queue_of_a_port_takes_its_share_of_the_clients() {
    let (near, far) = Model::builder().join(Model::builder()).unwrap();
    let open = |model, queues, address: &str| {
        let port = enara::Config::new().queues(queues).interrupts(Moderation::Immediate);
        let config = enara_rdma::Config::new().address(address.parse().unwrap());
        let endpoints = Endpoint::on_each_queue(&Port::open_model(model, port).unwrap(), config);
        endpoints.unwrap().into_iter().map(|it| long_timeouts().endpoint(it).unwrap())
    };
    let address: SocketAddr = "192.0.2.2:7".parse().unwrap();
    let serve = |config| Running::new(Server::bind(address, &config).unwrap());
    let servers: Vec<_> = open(&far, 2, "192.0.2.2/24").map(serve).collect();
    let client = open(&near, 1, "192.0.2.1/24").next().unwrap();
    (0..32).for_each(|_| call_once(Channel::open(address, &client).unwrap()));
    let runs: Vec<_> = servers.iter().map(|it| it.service.runs()).collect();
    assert!(runs.iter().all(|&runs| runs > 0) && runs.iter().sum::<usize>() == 32, "{runs:?}");
}
