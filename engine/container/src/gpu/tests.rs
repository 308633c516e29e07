use std::fs;

use serde_json::{Value, json};

use super::Inventory;

fn device(name: &str, files: &[&str]) -> Value {
    let nodes: Vec<_> = files.iter().map(|file| json!({"path": format!("/dev/{file}")})).collect();
    json!({"name": name, "containerEdits": {"deviceNodes": nodes}})
}

fn spec(kind: &str, devices: &[Value]) -> String {
    json!({"cdiVersion": "0.7.0", "kind": kind, "devices": devices}).to_string()
}

/// Each file is in a folder of its own.
fn find(files: &[(&str, &str)]) -> Inventory {
    let folders: Vec<_> = files.iter().map(|_| tempfile::tempdir().unwrap()).collect();
    files.iter().zip(&folders).for_each(|((name, text), it)| fs::write(it.path().join(name), text).unwrap());
    Inventory::find(&folders.iter().map(|folder| folder.path().to_owned()).collect::<Vec<_>>())
}

fn names(found: &Inventory) -> Vec<&str> {
    found.gpus.iter().map(|gpu| gpu.name.split_once('=').unwrap().1).collect()
}

#[test]
fn each_gpu_and_each_slice_counts_once() {
    let devices = [
        device("0", &["nvidia0", "dri/card0"]),
        device("GPU-a", &["dri/card0", "nvidia0"]),
        device("1", &["nvidia1"]),
        device("1:0", &["nvidia1", "nvidia-caps/a", "nvidia-caps/b"]),
        device("1:1", &["nvidia1", "nvidia-caps/c", "nvidia-caps/d"]),
        device("MIG-a", &["nvidia1", "nvidia-caps/a", "nvidia-caps/b"]),
        device("2", &["nvidia2"]),
        device("pair", &["nvidia0", "dri/card0", "nvidia2"]),
        device("all", &["nvidia0", "dri/card0", "nvidia1", "nvidia2"]),
    ];
    let other = spec("k8s.example.com/gpu", &[device("GPU-c", &["nvidia2"])]);
    let found = find(&[("k8s.json", &other), ("nvidia.json", &spec("nvidia.com/gpu", &devices))]);
    assert_eq!((names(&found), found.problems.len()), (vec!["0", "1:0", "1:1", "2"], 0));
    assert_eq!(found.known_as(&found.gpus[2].id), [2]);
    assert_eq!(found.known_as("/dev/dri/card9,/dev/nvidia0"), [0]);
}

#[test]
fn a_later_folder_wins_and_other_devices_are_no_gpus() {
    let [old, new] = ["old", "new"].map(|file| spec("a.com/gpu", &[device("0", &[file])]));
    let passthrough = spec("nvidia.com/pgpu", &[device("0", &["vfio/1"])]);
    let nic = r#"{"kind": "a.com/nic", "containerEdits": {"netDevices": []}}"#;
    let found = find(&[("a.json", &old), ("a.json", &new), ("b.json", &passthrough), ("c.json", nic)]);
    assert_eq!(found.gpus.iter().map(|gpu| &gpu.id).collect::<Vec<_>>(), ["/dev/new"]);
    assert!(found.problems.is_empty());
}

#[test]
fn yaml_reads_as_editors_save_it() {
    let text =
        "---\ncdiVersion: 0.5.0\nkind: a.com/gpu\ndevices:\n- name: 0\n  containerEdits:\n    env: [A=1]\n";
    for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n")), text.trim_end().into()] {
        assert_eq!(names(&find(&[("a.yaml", &text)])), ["0"], "{text:?}");
    }
}

#[test]
fn a_broken_spec_is_named_with_its_cause_and_costs_no_other() {
    let with = |edits: Value| spec("b.com/gpu", &[json!({"name": "0", "containerEdits": edits})]);
    let mount = |host: &str, inside: &str| json!({"hostPath": host, "containerPath": inside});
    let link = json!({"args": ["hook", "create-symlinks", "--link", "a::../b"]});
    for (text, cause) in [
        ("{".into(), "EOF"),
        (spec("gpu", &[]), "VENDOR/CLASS"),
        (spec("b.com/gpu", &[]), "no devices"),
        (with(json!({"deviceNode": []})), "unknown field `deviceNode`"),
        (with(json!({"env": ["A"]})), "NAME=VALUE"),
        (with(json!({"deviceNodes": [{"path": "/dev/../gpu"}]})), "not below /dev"),
        (with(json!({"mounts": [mount("/no/libcuda.so", "/lib/a")]})), "generate the spec again"),
        (with(json!({"mounts": [mount("/", "lib")]})), "absolute"),
        (with(json!({"mounts": [mount("/", "/a"), mount("/dev", "/a")]})), "two files"),
        (with(json!({"hooks": [link]})), "TARGET::PATH"),
    ] {
        let found = find(&[("good.json", &spec("a.com/gpu", &[device("a", &["a"])])), ("bad.json", &text)]);
        assert_eq!(names(&found), ["a"]);
        assert!(
            matches!(&found.problems[..], [it] if it.contains("bad.json") && it.contains(cause)),
            "{found:?}"
        );
    }
}
