//! Order, half-close, back-pressure and delivery.

use std::io::{ErrorKind, Read, Write};
use std::thread;
use std::time::{Duration, Instant};

use enara::model::{Conditions, Fault, Model};
use enara_stream::Listener;

use crate::net::{self, LONG, Net, WINDOW, each, each_socket, eventually, random_bytes, read_all};

#[test]
fn writes_of_any_size_cross_both_ways_at_once() {
    each(|net| {
        let (client, server) = net.pair();
        assert_eq!(client.peer_addr(), server.local_addr());
        let sent = [1, 2].map(|seed| random_bytes(WINDOW + 300_000, seed));
        thread::scope(|scope| {
            for (mut stream, bytes) in [&client, &server].into_iter().zip(&sent) {
                scope.spawn(move || {
                    let (mut left, mut random) = (&bytes[..], fastrand::Rng::with_seed(3));
                    while !left.is_empty() {
                        let most = 1 << random.u32(..18);
                        let len = random.usize(..=most).min(left.len());
                        left = &left[stream.write(&left[..len]).unwrap()..];
                    }
                    stream.shutdown().unwrap();
                });
            }
            scope.spawn(|| assert!(read_all(&server) == sent[0]));
            assert!(read_all(&client) == sent[1]);
        });
    });
}

#[test]
fn either_end_may_speak_first_and_answer_after_the_other_has_shut_down() {
    each_socket(|net| {
        let (client, server) = net.pair();
        (&server).write_all(b"question").unwrap();
        server.shutdown().unwrap();
        assert_eq!((&server).write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!((read_all(&client), read_all(&client)), (b"question".to_vec(), vec![]));
        (&client).write_all(b"answer").unwrap();
        drop(client);
        assert_eq!(read_all(&server), b"answer");
        server.shutdown().unwrap();
    });
}

#[test]
fn a_stalled_reader_holds_up_only_its_own_direction_and_loses_nothing() {
    each(|net| {
        let ((mut writer, mut reader), bytes) = (net.pair(), random_bytes(WINDOW + 100_000, 1));
        // Small writes fill the window as well as large ones.
        bytes[..500].chunks(1).for_each(|byte| writer.write_all(byte).unwrap());
        writer.write_all(&bytes[500..WINDOW]).unwrap();
        writer.set_timeout(Some(Duration::from_millis(100)));
        assert_eq!(writer.write(b"x").unwrap_err().kind(), ErrorKind::WouldBlock);
        writer.set_timeout(Some(LONG));

        reader.write_all(&bytes[..200_000]).unwrap();
        reader.shutdown().unwrap();
        assert!(read_all(&writer) == bytes[..200_000]);
        let (mut other, beside) = net.pair();
        other.write_all(b"beside").and_then(|()| other.shutdown()).unwrap();
        assert_eq!(read_all(&beside), b"beside");

        thread::scope(|scope| {
            scope.spawn(|| assert!(read_all(&reader) == bytes));
            writer.write_all(&bytes[WINDOW..]).unwrap();
            drop(writer);
        });
    });
}

#[test]
fn a_reader_may_stall_for_longer_than_the_peer_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let (mut net, vpc) = Net::vpc(Conditions::new());
    (net.client, net.server) = (net.client.peer_timeout(TIMEOUT), net.server.peer_timeout(TIMEOUT));
    let (mut writer, reader) = net.pair();
    writer.write_all(&vec![1; WINDOW]).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || writer.write_all(&[1]).unwrap());
        let end = vpc.lock().unwrap().now() + TIMEOUT + TIMEOUT / 4;
        eventually(|| {
            let mut vpc = vpc.lock().unwrap();
            vpc.advance(Duration::from_millis(1));
            (vpc.now() > end).then_some(())
        });
        assert_eq!(read_all(&reader).len(), WINDOW + 1);
    });
}

#[test]
fn a_stream_that_is_shut_down_may_receive_for_longer_than_the_peer_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let (mut net, vpc) = Net::vpc(Conditions::new());
    net.client = net.client.peer_timeout(TIMEOUT);
    let (client, mut server) = net.pair();
    vpc.lock().unwrap().set_conditions(Conditions::new().round_trip(Duration::from_millis(10)));
    thread::scope(|scope| {
        let reader = scope.spawn(|| read_all(&client).len());
        scope.spawn(|| client.shutdown().unwrap());
        let (start, mut written) = (Instant::now(), 0);
        while start.elapsed() < TIMEOUT + TIMEOUT / 4 {
            written += server.write(b"x").unwrap();
            thread::sleep(Duration::from_micros(200));
        }
        drop(server);
        assert_eq!(reader.join().unwrap(), written);
    });
}

#[test]
fn what_a_dropped_stream_accepted_waits_for_a_late_accept() {
    each(|net| {
        let (listener, bytes) = (net.listener(), random_bytes(WINDOW, 1));
        net.connect(&listener).write_all(&bytes).unwrap();
        assert!(read_all(&net::patient(listener.accept().unwrap())) == bytes);
    });
}

#[test]
fn a_writer_learns_that_its_peer_dropped_the_stream_with_bytes_unread() {
    each_socket(|net| {
        let (mut writer, mut reader) = net.pair();
        writer.write_all(b"read, unread").unwrap();
        reader.read_exact(&mut [0; 6]).unwrap();
        reader.write_all(b"bye").unwrap();
        drop(reader);
        assert_eq!(read_all(&writer), b"bye");
        for error in [writer.write(b"x").unwrap_err(), writer.shutdown().unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::BrokenPipe);
            assert!(error.to_string().contains("with 6 bytes unread"), "{error}");
        }
    });
}

#[test]
fn a_shutdown_wakes_a_thread_that_waits_to_write() {
    let (mut writer, reader) = Net::loopback("tcp").pair();
    writer.write_all(&vec![0; WINDOW]).unwrap();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| (&writer).write(b"x"));
        writer.shutdown().unwrap();
        assert_eq!(waiting.join().unwrap().unwrap_err().kind(), ErrorKind::BrokenPipe);
    });
    assert_eq!(read_all(&reader).len(), WINDOW);
}

#[test]
fn a_cut_link_is_an_error_and_never_the_end_of_the_stream() {
    let (mut net, vpc) = Net::vpc(Conditions::new());
    let timeout = Duration::from_secs(2);
    (net.client, net.server) = (net.client.peer_timeout(timeout), net.server.peer_timeout(timeout));
    let (mut client, _server) = net.pair();
    vpc.lock().unwrap().set_conditions(Conditions::new().loss(1.0));
    client.write_all(b"lost").unwrap();
    assert_eq!(client.shutdown().unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_lost_device_ends_the_wait_for_a_client() {
    let model = Model::builder().build().unwrap();
    let config = net::on_model(&model, [192, 0, 2, 1].into());
    let listener = Listener::bind("192.0.2.1:7", &config).unwrap();
    model.inject(Fault::Gone);
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::NetworkDown);
}
