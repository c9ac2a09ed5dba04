//! The networks that a test's client and server run on.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use enara::model::{Conditions, Model, Vpc};
use enara::{Moderation, Port};
use enara_rdma::{Address, Endpoint};
use enara_stream::{Config, Listener, Policy, Stream};

/// No wait that should end comes near this, even on a busy machine.
pub const LONG: Duration = Duration::from_secs(60);
pub const WINDOW: usize = 2 << 20;

pub struct Net {
    pub client: Config,
    pub server: Config,
    pub server_ip: IpAddr,
}

/// Runs `test` on `udp`, on `tcp`, and on models whose network loses and reorders frames.
pub fn each(test: impl Fn(&Net)) {
    each_socket(&test);
    println!("on models that lose 2%");
    let conditions = Conditions::new().loss(0.02).reordering(0.02, Duration::from_micros(300));
    let (net, vpc) = Net::vpc(conditions);
    test(&net);
    assert!(vpc.lock().unwrap().traffic().lost > 0, "the test is too short to meet a loss");
}

pub fn each_socket(test: impl Fn(&Net)) {
    for device in ["udp", "tcp"] {
        println!("on {device}");
        test(&Net::loopback(device));
    }
}

/// Settings that never fall back.
pub fn on(device: &str, ip: IpAddr) -> Config {
    let policy = if device == "tcp" { Policy::Tcp } else { Policy::RequireRdma };
    Config::new().device(format!("{device},address={ip}")).policy(policy).peer_timeout(LONG)
}

/// An address that no other endpoint of any test process has.
pub fn new_ip() -> IpAddr {
    static COUNT: AtomicU32 = AtomicU32::new(1);
    let host = (std::process::id() % 4096) << 10 | COUNT.fetch_add(1, Ordering::Relaxed);
    Ipv4Addr::from_bits(0x7f80_0000 | host).into()
}

pub fn random_bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len.div_ceil(16)).flat_map(|_| random.u128(..).to_le_bytes()).take(len).collect()
}

#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + LONG;
    loop {
        match attempt() {
            Some(outcome) => return outcome,
            None => assert!(Instant::now() < deadline, "it never happened"),
        }
        thread::sleep(Duration::from_millis(1));
    }
}

impl Net {
    pub fn loopback(device: &str) -> Self {
        let server_ip = new_ip();
        Self { client: on(device, new_ip()), server: on(device, server_ip), server_ip }
    }

    /// A thread moves the network's time on for as long as the network is kept, and then for
    /// as long as dropped streams need to close.
    pub fn vpc(conditions: Conditions) -> (Self, Arc<Mutex<Vpc>>) {
        let mut vpc = Vpc::new(conditions, 1);
        let ips = [1, 2].map(|host| IpAddr::from([192, 0, 2, host]));
        let [client, server] = ips.map(|ip| on_model(&vpc.attach(Model::builder()).unwrap(), ip));
        let vpc = Arc::new(Mutex::new(vpc));
        let own = vpc.clone();
        thread::spawn(move || {
            let tick = |step| {
                own.lock().unwrap().advance(step);
                thread::sleep(step);
            };
            while Arc::strong_count(&own) > 1 {
                tick(Duration::from_micros(100));
            }
            (0..10_000).for_each(|_| tick(Duration::from_millis(1)));
        });
        (Self { client, server, server_ip: ips[1] }, vpc)
    }

    pub fn listener(&self) -> Listener {
        Listener::bind((self.server_ip, 0), &self.server).unwrap()
    }

    pub fn connect(&self, listener: &Listener) -> Stream {
        patient(Stream::connect(listener.local_addr(), &self.client).unwrap())
    }

    /// A client's stream and the server's.
    pub fn pair(&self) -> (Stream, Stream) {
        let listener = self.listener();
        (self.connect(&listener), patient(listener.accept().unwrap()))
    }
}

pub fn on_model(model: &Model, ip: IpAddr) -> Config {
    let port = Port::open_model(model, enara::Config::new().interrupts(Moderation::Immediate));
    let config = enara_rdma::Config::new().address(Address::new(ip, 24).unwrap());
    let endpoint = Endpoint::on_port(&port.unwrap(), config).unwrap();
    Config::new().peer_timeout(LONG).endpoint(endpoint).unwrap()
}

/// A call that would hang fails instead.
pub fn patient(mut stream: Stream) -> Stream {
    stream.set_timeout(Some(LONG));
    stream
}

pub fn read_all(mut stream: &Stream) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

pub fn run<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(LONG, test).await.expect("it never ended") })
}
