//! Loads the stand-in, and lends its world to one test at a time.

use std::net::IpAddr;
use std::path::Path;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use enara_rdma::{Config, Endpoint, Error};
use enara_stand_in::{Profile, Trap, World};

use crate::pair::{CLIENT, PATIENCE, Pair, SERVER, new_loopback};

pub type Card = fn(&str, IpAddr) -> Profile;

const NAMES: [&str; 2] = ["near", "far"];

#[expect(unsafe_code, reason = "loads a library")]
static WORLD: LazyLock<&Mutex<World>> = LazyLock::new(|| {
    let built = std::env::current_exe().unwrap().with_file_name("libenara_stand_in.so");
    for name in ["libibverbs.so.1", "librdmacm.so.1"] {
        _ = std::os::unix::fs::symlink(&built, Path::new(env!("OUT_DIR")).join(name));
    }
    // SAFETY: the library came from the same run of the compiler as the types that we have of it.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new("libibverbs.so.1").unwrap()));
        library.get::<fn() -> &'static Mutex<World>>("stand_in_world").expect("not the stand-in")()
    }
});

pub fn world() -> MutexGuard<'static, World> {
    WORLD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes a call of one end's fail, after some others of that name have succeeded.
pub fn trap(end: usize, name: &'static str, after: usize, errno: i32) {
    world().trap = Some(Trap { caller: end, name, after, errno });
}

/// Lets traffic flow again.
pub fn resume() {
    let mut world = world();
    (world.is_paused, world.holds_send_completions) = (false, false);
    world.run();
}

/// A machine with two cards. When it is dropped, nothing may be left, and no rule broken.
pub struct Machine {
    pub addresses: [IpAddr; 2],
    pub may_leak: bool,
    _turn: MutexGuard<'static, ()>,
}

impl Machine {
    pub fn with(card: Card) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let addresses = [new_loopback(), new_loopback()];
        *world() = World::new();
        world().devices = [CLIENT, SERVER].map(|end| card(NAMES[end], addresses[end])).into();
        Self { addresses, may_leak: false, _turn: turn }
    }

    pub fn open(&self, end: usize, config: Config) -> Result<Endpoint, Error> {
        world().caller = end;
        Endpoint::open(&format!("verbs:{},address={}/8", NAMES[end], self.addresses[end]), config)
    }

    pub fn pair(&self) -> Pair {
        self.pair_with(Config::new())
    }

    pub fn pair_with(&self, config: Config) -> Pair {
        let [client, server] = [CLIENT, SERVER].map(|end| self.open(end, config.clone()).unwrap());
        Pair::new(client, server, self.addresses[SERVER])
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        // A half-made iWARP connection is taken down on a thread of its own.
        let start = Instant::now();
        while !self.may_leak && !world().live().is_empty() {
            assert!(start.elapsed() < PATIENCE / 6, "leaked: {:?}", world().live());
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(world().violations, [""; 0]);
    }
}
