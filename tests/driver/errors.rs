//! Bad settings and device strings are refused with their cause and remedy.

use enara::rss::HashFunction;
use enara::{Config, ErrorKind, Moderation, Port, TxMode};
use enara_model::Profile;
use enara_tests::{Rig, model};

fn bad_settings() -> Vec<(Config, ErrorKind, &'static str)> {
    use ErrorKind::{InvalidInput, Unsupported};
    let new = Config::new;
    vec![
        (new().queues(0), InvalidInput, "queues cannot be 0 here: choose from 1 to 8"),
        (new().queues(usize::MAX), InvalidInput, "choose from 1 to 8"),
        (new().mtu(127), InvalidInput, "MTU cannot be 127 here: choose from 128 to 9216"),
        (new().mtu(usize::MAX), InvalidInput, "choose from 128 to 9216"),
        (new().rx_ring(128), InvalidInput, "Rx ring cannot be 128 deep"),
        (new().rx_ring(1000), InvalidInput, "a power of two from 256 to 1024"),
        (new().rx_ring(2048), InvalidInput, "a power of two from 256 to 1024"),
        (new().tx_ring(0), InvalidInput, "Tx ring cannot be 0 deep"),
        (new().tx_ring(2048), InvalidInput, "a power of two from 256 to 1024"),
        (new().buffer_size(16_321), InvalidInput, "choose from 1400 to 16320"),
        (new().buffers(1000), InvalidInput, "buffers cannot be 1000 here: choose from 1088"),
        (new().buffers(usize::MAX), InvalidInput, "the number of buffers"),
        (new().lpc_size(33), InvalidInput, "choose from 0 to 32"),
        (new().rss_table([1]), InvalidInput, "each below 1"),
        (new().rss_table(std::iter::repeat(0)), InvalidInput, "give 1 to 128 entries"),
        (new().tx_mode(TxMode::Llq256), Unsupported, "no LLQ"),
        (new().fragment_bypass(true), Unsupported, "no fragment bypass"),
        (new().tx_timestamps(true), Unsupported, "no Tx timestamps"),
        (new().rss_key([1; 40]), Unsupported, "RSS key"),
        (new().rss_function(HashFunction::Crc32), Unsupported, "RSS key or function"),
    ]
}

#[test]
fn bad_settings_do_not_open_and_leave_the_device_usable() {
    let model = model(Profile::no_llq()).build().unwrap();
    for (config, kind, words) in bad_settings() {
        let error = Port::open_model(&model.clone().into(), config).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
    Rig::open(model, Config::new()).assert_echoes();
}

#[test]
fn bad_settings_do_not_disturb_a_running_port() {
    let mut rig = Rig::new(Profile::no_llq(), Config::new());
    let before = (rig.port.info(), rig.port.config(), rig.rx_rings());
    for (config, kind, _) in bad_settings() {
        assert_eq!(rig.port.reconfigure(|_| config).unwrap_err().kind(), kind);
    }
    assert_eq!((rig.port.info(), rig.port.config(), rig.rx_rings()), before);
    rig.assert_echoes();
}

#[test]
fn interrupts_need_a_vector_for_each_queue() {
    let model = model(Profile { vectors: 3, ..Profile::nitro_v4() }).build().unwrap();
    let config = Config::new().queues(3).interrupts(Moderation::Immediate);
    let error = Port::open_model(&model.into(), config).unwrap_err();
    assert!(error.to_string().contains("choose from 1 to 2"), "{error}");
}

#[test]
fn host_tx_on_a_device_without_it_says_so() {
    let error = Port::open("model:nitro-v6", Config::new().tx_mode(TxMode::Host)).unwrap_err();
    assert!(error.to_string().contains("Tx queue in host memory"), "{error}");
}

#[test]
fn bad_device_strings_name_the_remedy() {
    for (device, words) in [
        ("", "give `model`, `model:PROFILE`"),
        ("eth0", "`enara devices`"),
        ("models", "is not a device"),
        ("model:nitro-v9", "choose from no-llq, nitro-v3"),
        ("model:nitro-v4,speed=9", "no option \"speed\""),
        ("model:nitro-v4,fault=melt", "choose from keep-alive-loss"),
        ("model:nitro-v4,fault=stall@soon", "such as 2s"),
        ("model:nitro-v4,pps=-1", "give a whole number"),
        ("model:nitro-v4,tap=", "1 to 15 characters"),
    ] {
        let error = Port::open(device, Config::new()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn device_strings_work_as_people_type_them() {
    for device in [" model:nitro-v3\n", "MODEL:Nitro-V3", "model: nitro-v3, fault = stall @ 1h,"] {
        assert_eq!(Port::open(device, Config::new()).unwrap().info().name, "model:nitro-v3");
    }
}
