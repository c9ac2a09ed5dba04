//! TCP between two models. The lab has the same stack talk to Linux.

use std::io::{BufRead, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use enara::model::{Builder, Model};
use enara::net::Host;
use enara::tcp::{self, Listener, Ready, Stack, Stream};
use enara::{Batch, Config, Port};

const QUEUES: usize = 4;

struct End {
    port: Port,
    host: Host,
    stacks: Vec<Stack>,
}

/// One thread polls both ends, so nothing here may wait.
struct Pair {
    client: End,
    server: End,
    listeners: Vec<Listener>,
}

impl End {
    fn new(model: &Model, number: u8, tcp_config: &tcp::Config) -> Self {
        let port = Port::open_model(model, Config::new().queues(QUEUES).mtu(9001)).unwrap();
        let addresses = [format!("192.0.2.{number}/24"), format!("2001:db8::{number}/64")];
        let host = Host::new(&port, addresses.map(|it| it.parse().unwrap()), []).unwrap();
        let queues = (0..QUEUES).map(|index| port.take_queue(index).unwrap());
        let stacks = queues.map(|it| Stack::with_config(it, host.clone(), tcp_config.clone()));
        Self { stacks: stacks.collect(), port, host }
    }
}

impl Drop for Pair {
    /// A stack that is dropped waits for its peer, which this thread would no longer poll.
    fn drop(&mut self) {
        self.listeners.clear();
        for _ in 0..100 {
            self.client.stacks.iter().chain(&self.server.stacks).for_each(|stack| _ = stack.poll());
        }
    }
}

impl Pair {
    fn new(builder: Builder, tcp_config: tcp::Config) -> Self {
        let (near, far) = builder.clone().join(builder.mac([2, 0, 0, 0, 0, 2])).unwrap();
        let (client, server) = (End::new(&near, 1, &tcp_config), End::new(&far, 2, &tcp_config));
        let listeners = server.stacks.iter().map(|stack| stack.listen(7, 32).unwrap()).collect();
        Self { client, server, listeners }
    }

    fn plain() -> Self {
        Self::new(Model::builder(), tcp::Config::new())
    }

    fn until<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            if let Some(outcome) = attempt(self) {
                return outcome;
            }
            assert!(Instant::now() < deadline, "it never happened");
            let stacks = self.client.stacks.iter().chain(&self.server.stacks);
            if stacks.map(|stack| stack.poll().unwrap()).sum::<usize>() == 0 {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    }

    fn connect(&mut self, queue: usize, to: &str) -> [Stream; 2] {
        let client = self.client.stacks[queue].start_connect(address(to)).unwrap();
        let server = self.until(|pair| {
            pair.listeners.iter_mut().find_map(|it| it.accept(Duration::ZERO).unwrap())
        });
        assert_eq!(server.peer_addr(), client.local_addr());
        let mut ends = [client, server];
        ends.iter_mut().for_each(|end| end.set_timeout(Duration::ZERO));
        ends
    }

    fn carry(&mut self, from: &mut Stream, to: &mut Stream, data: &[u8]) {
        let (mut unsent, mut received) = (data, Vec::new());
        self.until(|_| {
            unsent = &unsent[from.write(unsent).unwrap_or(0)..];
            assert_eq!(to.read_to_end(&mut received).unwrap_err().kind(), ErrorKind::WouldBlock);
            (received.len() >= data.len()).then_some(())
        });
        assert!(received == data);
    }

    fn read(&mut self, stream: &mut Stream) -> Result<usize, ErrorKind> {
        let mut read = || stream.read(&mut [0; 100]).map_err(|error| error.kind());
        self.until(|_| Some(read()).filter(|outcome| *outcome != Err(ErrorKind::WouldBlock)))
    }
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn data(len: u32) -> Vec<u8> {
    (0..len).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8).collect()
}

#[test]
fn every_queue_gets_its_own_replies_from_a_device_that_misbehaves() {
    let mut pair = Pair::new(Model::builder().profile("nitro-v5").misbehave(1), tcp::Config::new());
    for queue in (0..QUEUES).rev() {
        for to in ["192.0.2.2:7", "[2001:db8::2]:7"] {
            let [mut client, mut server] = pair.connect(queue, to);
            pair.carry(&mut client, &mut server, &data(200_000));
            pair.carry(&mut server, &mut client, &data(3));
        }
    }
    assert_eq!(pair.client.port.model().unwrap().violations(), [""; 0]);
}

#[test]
fn a_write_leaves_at_once_in_segments_that_suit_the_path() {
    for (tcp_config, segments) in [(tcp::Config::new().path_mtu(1500), 2), (tcp::Config::new(), 1)]
    {
        let mut pair = Pair::new(Model::builder(), tcp_config);
        let [mut client, _server] = pair.connect(1, "192.0.2.2:7");
        let before = pair.client.port.stats().total;
        client.write_all(b"1").unwrap();
        client.write_all(&data(1461)).unwrap();
        let after = pair.client.port.stats().total;
        assert_eq!(after.tx_cnt - before.tx_cnt, 1 + segments);
        assert_eq!((after.tx_csum_software, after.tx_copied), (0, 0));
        client.abort();
    }
}

#[test]
fn an_open_connection_allocates_nothing() {
    let mut pair = Pair::new(Model::builder().virtual_time(), tcp::Config::new());
    let [mut client, mut server] = pair.connect(1, "192.0.2.2:7");
    let mut order = || {
        client.write_all(b"buy").unwrap();
        assert_eq!(pair.read(&mut server), Ok(3));
    };
    (0..100).for_each(|_| order()); // The model's own buffers grow at first.
    assert_eq!(allocation_counter::measure(|| (0..100).for_each(|_| order())).count_total, 0);
}

#[test]
fn a_connection_outlives_a_reset_of_the_device() {
    let mut pair = Pair::plain();
    let [mut client, mut server] = pair.connect(2, "192.0.2.2:7");
    for port in [pair.client.port.clone(), pair.server.port.clone()] {
        port.reset().unwrap();
        pair.carry(&mut client, &mut server, &data(50_000));
    }
}

#[test]
fn a_close_is_an_end_of_file_and_a_refusal_is_an_error() {
    let mut pair = Pair::plain();
    let [mut client, mut server] = pair.connect(0, "192.0.2.2:7");
    client.shutdown().unwrap();
    assert_eq!(client.write(b"late").unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(pair.read(&mut server), Ok(0));
    server.write_all(b"bye").unwrap();
    drop(server);
    assert_eq!([pair.read(&mut client), pair.read(&mut client)], [Ok(3), Ok(0)]);

    let mut refused = pair.client.stacks[3].start_connect(address("192.0.2.2:8")).unwrap();
    refused.set_timeout(Duration::ZERO);
    assert_eq!(pair.read(&mut refused), Err(ErrorKind::ConnectionRefused));
    assert_eq!(refused.is_connected().unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn what_cannot_be_dialled_is_explained() {
    let pair = Pair::new(Model::builder(), tcp::Config::new().source_ports(5000..=5000));
    let dial = |stack: &Stack, to| stack.start_connect(address(to));
    let stacks = &pair.client.stacks;
    let open: Vec<_> = stacks.iter().filter_map(|it| dial(it, "192.0.2.2:7").ok()).collect();
    assert_eq!(open.len(), 1, "the one port leads to one queue");
    for stack in stacks {
        assert_eq!(dial(stack, "192.0.2.2:7").unwrap_err().kind(), ErrorKind::AddrNotAvailable);
    }
    assert!(dial(&stacks[0], "198.51.100.1:7").unwrap_err().to_string().contains("gateway"));

    let pair = Pair::plain();
    let unanswered =
        pair.client.stacks[0].connect(address("192.0.2.9:7"), Duration::from_millis(5));
    assert_eq!(unanswered.unwrap_err().kind(), ErrorKind::HostUnreachable);
}

#[test]
fn a_datagram_can_be_answered_with_a_write() {
    let mut pair = Pair::plain();
    let [mut client, mut server] = pair.connect(0, "192.0.2.2:7");
    let to = address("192.0.2.1:9");
    let template = pair.server.host.udp_template(9, to, pair.client.host.mac()).unwrap();
    pair.server.stacks[0].with_queue(|queue| {
        let mut batch = Batch::new();
        queue.alloc_batch(&mut batch, 1);
        template.write(&mut batch[0], 4).unwrap().copy_from_slice(b"tick");
        queue.send(&mut batch).unwrap();
    });
    let len = pair.until(|pair| {
        for stack in &pair.client.stacks {
            stack.datagrams(|tick| client.write_all(tick.payload()).unwrap());
        }
        server.read(&mut [0; 9]).ok()
    });
    assert_eq!(len, 4);
}

#[test]
fn only_streams_with_news_are_ready() {
    let mut pair = Pair::plain();
    let mut ends: Vec<_> = (0..20).map(|_| pair.connect(1, "192.0.2.2:7")).collect();
    let news = |pair: &mut Pair| {
        let stacks = pair.server.stacks.iter();
        Vec::from_iter(
            stacks.flat_map(|it| std::iter::from_fn(|| it.next_ready(Duration::ZERO).unwrap())),
        )
    };
    assert!(news(&mut pair).contains(&Ready::Listener(7)));
    let [client, server] = &mut ends[13];
    assert!(client.is_connected().unwrap());
    client.write_all(b"order").unwrap();
    assert_eq!(
        pair.until(|pair| Some(news(pair)).filter(|it| !it.is_empty())),
        [Ready::Stream(server.id())]
    );
    assert_eq!((pair.read(server), news(&mut pair)), (Ok(5), vec![]));
    assert_eq!((server.stats().bytes_received, client.stats().retrans), (5, 0));
}

#[test]
fn a_message_is_read_in_place_once_all_of_it_has_come() {
    let mut pair = Pair::plain();
    let [mut client, mut server] = pair.connect(0, "192.0.2.2:7");
    let message = data(300_000);
    client.write_all(&message[..10]).unwrap();
    pair.until(|_| server.fill_buf().ok().map(drop));
    assert_eq!(server.fill_at_least(11).unwrap_err().kind(), ErrorKind::WouldBlock);
    client.write_all(&message[10..]).and_then(|()| client.shutdown()).unwrap();
    assert!(pair.until(|_| Some(server.fill_at_least(message.len()).ok()? == message)));
    server.consume(message.len() - 3);
    assert_eq!(pair.until(|_| Some(server.fill_at_least(4).ok()?.len())), 3);
    assert_eq!([pair.read(&mut server), pair.read(&mut server)], [Ok(3), Ok(0)]);
    pair.until(|_| client.close().ok());
}

#[test]
fn data_has_the_time_of_its_arrival() {
    let mut pair = Pair::plain();
    pair.server.port.reconfigure(|config| config.timestamps(true)).unwrap();
    let [mut client, mut server] = pair.connect(0, "192.0.2.2:7");
    assert_eq!(server.timestamp(), None);
    let times = [(); 2].map(|()| {
        pair.carry(&mut client, &mut server, b"tick");
        server.timestamp().unwrap().time()
    });
    assert!(times[0] < times[1]);
}

#[test]
fn a_stream_that_is_not_read_holds_none_of_the_queues_buffers() {
    let mut pair = Pair::plain();
    let mut unread: Vec<_> = (0..10).map(|_| pair.connect(1, "192.0.2.2:7")).collect();
    for _ in 0..2 * pair.server.port.info().buffers / unread.len() {
        unread.iter_mut().for_each(|[client, _]| client.write_all(b"1").unwrap());
        pair.client.stacks.iter().chain(&pair.server.stacks).for_each(|stack| _ = stack.poll());
    }
    let [mut client, mut server] = pair.connect(1, "192.0.2.2:7");
    pair.carry(&mut client, &mut server, &data(100_000));
    assert_eq!(pair.server.port.stats().total.rx_page_alloc_fail, 0);
    unread.into_iter().flatten().for_each(Stream::abort);
}

#[test]
fn an_idle_connection_takes_under_a_kibibyte() {
    const COUNT: usize = 1800; // Just after the tables have doubled.
    let mut pair = Pair::new(Model::builder().virtual_time(), tcp::Config::new());
    let _warm = [0, 1].map(|queue| pair.connect(queue, "192.0.2.2:7"));
    let mut ends = Vec::new();
    let held = allocation_counter::measure(|| {
        ends.reserve_exact(COUNT);
        for _ in 0..COUNT {
            let [mut client, mut server] = pair.connect(1, "192.0.2.2:7");
            pair.carry(&mut client, &mut server, b"request");
            pair.carry(&mut server, &mut client, b"reply");
            pair.client.port.model().unwrap().advance(Duration::from_millis(1));
            pair.until(|_| (server.unacknowledged() == 0).then_some(()));
            ends.push([client, server]);
        }
    });
    let each = held.bytes_current as usize / (2 * COUNT);
    assert!(each < 1024, "{each} bytes");
}

fn stack_on(port: &Port, address: &str) -> Stack {
    Stack::new(
        port.take_queue(0).unwrap(),
        Host::new(port, [address.parse().unwrap()], []).unwrap(),
    )
}

/// Writes 1 MB to a server that does `serve`, and ends as a program does that returns from `main`.
fn write_and_leave<T: Send>(
    serve: impl FnOnce(Stream) -> T + Send,
    leave: impl FnOnce(Stack),
) -> T {
    let config = Config::new().interrupts(enara::Moderation::Immediate);
    let (near, far) = Port::open_model_pair("model", config).unwrap();
    std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            let mut listener = stack_on(&far, "192.0.2.2/24").listen(7, 1).unwrap();
            serve(listener.accept(Duration::from_secs(120)).unwrap().unwrap())
        });
        let stack = stack_on(&near, "192.0.2.1/24");
        let mut stream = stack.connect(address("192.0.2.2:7"), Duration::from_secs(120)).unwrap();
        stream.write_all(&data(1_000_000)).and_then(|()| stream.flush()).unwrap();
        drop(stream);
        leave(stack);
        server.join().unwrap()
    })
}

#[test]
fn what_was_written_arrives_though_the_program_just_ends() {
    let read_all = |mut stream: Stream| {
        let mut all = Vec::new();
        stream.read_to_end(&mut all).map(|_| all).unwrap()
    };
    assert!(write_and_leave(read_all, drop) == data(1_000_000));
}

#[test]
fn what_was_written_and_did_not_arrive_is_an_error() {
    let read_little =
        |mut stream: Stream| stream.read_exact(&mut [0; 10]).map(|()| stream.abort()).unwrap();
    write_and_leave(read_little, |stack| {
        let error = stack.linger(Duration::from_secs(120)).unwrap_err();
        assert!(error.to_string().contains("not acknowledged") && stack.stats().bytes_lost > 0);
    });
}

/// As in the manual's first sample: reads never wait, and writes do.
#[test]
fn a_burst_of_orders_larger_than_the_window_goes_out_whole() {
    let config = Config::new().interrupts(enara::Moderation::Immediate);
    let (near, far) = Port::open_model_pair("model", config).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let stack = stack_on(&near, "192.0.2.1/24");
            let mut orders =
                stack.connect(address("192.0.2.2:7"), Duration::from_secs(120)).unwrap();
            orders.set_read_timeout(Duration::ZERO);
            data(1_400_000).chunks(200).for_each(|order| orders.write_all(order).unwrap());
            assert_eq!(orders.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        });
        let (mut listener, mut all) =
            (stack_on(&far, "192.0.2.2/24").listen(7, 1).unwrap(), Vec::new());
        listener.accept(Duration::from_secs(120)).unwrap().unwrap().read_to_end(&mut all).unwrap();
        assert!(all == data(1_400_000));
    });
}
