//! `enara rfc2544` on the model.

use std::fs;

use rustix::process::Signal;

use crate::common::{Running, enara, json};
use crate::traffic::{assert_fails, run};

#[test]
fn an_allowance_bounds_every_test_and_the_page_keeps_a_title_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = enara(
        "rfc2544 -d model,pps=2000 --sizes 64,imix --rate 8k --duration 200ms --linger 40ms --pause 20ms \
         --report page.html --title <script>&",
    );
    let result = json(command.current_dir(&folder), 0);
    assert!(result["sizes"][0]["name"] == "64" && result["sizes"][1]["name"] == "imix", "{result}");
    for size in result["sizes"].as_array().unwrap() {
        // Each frame counts going and coming, and the model allows a burst of 10 ms.
        assert!(size["throughput"]["pps"].as_f64().unwrap() <= 1_000.0 * 1.06, "{size}");
        // On a busy machine the sender can be the limit too, but never the device under test.
        let limit = size["throughput"]["limited_by"].as_str().unwrap();
        assert!(["allowance", "sender"].contains(&limit), "{size}");
        assert!(size["latency"]["samples"].as_u64() > Some(0), "{size}");
        assert!(size["frame_loss"][0]["loss_percent"].as_f64() > Some(0.0), "{size}");
        assert_eq!(size["frame_loss"][1]["load_percent"], 90);
        assert_eq!(size["back_to_back"]["limited_by"], "allowance");
    }
    let page = fs::read_to_string(folder.path().join("page.html")).unwrap();
    assert!(page.contains("<h1>&lt;script&gt;&amp;</h1>") && !page.contains("<script"));
    assert!(page.matches("<svg").count() == 5 && page.contains("software model"));
}

#[test]
fn a_slow_sender_is_named_and_a_signal_keeps_what_was_finished() {
    let result =
        run("rfc2544 --sizes 128 --tests throughput --rate 9e8 --duration 300ms --linger 60s");
    assert!(
        result["sizes"][0]["throughput"]["limited_by"] == "sender"
            && result["sizes"][0]["latency"].is_null()
    );

    let mut command =
        enara("rfc2544 --rate 100 --duration 300ms --linger 60s --repeats 60000 --json");
    let mut running = Running::start(&mut command);
    assert!(running.wait_for("back-to-back").ends_with(" left"));
    let result = running.stop(Signal::INT, 0);
    let size = &result["sizes"][0];
    assert!(
        result["interrupted"] == true
            && size["back_to_back"].is_null()
            && size["latency"].is_object()
    );
}

#[test]
fn mistakes_are_refused_before_any_trial() {
    assert_fails("rfc2544 --sizes 64,9000", 2, "--mtu");
    assert_fails("rfc2544 --loss-tolerance 100", 2, "under 100%");
    assert_fails("rfc2544 --report /no/such/folder/page.html", 2, "folder that exists");
}
