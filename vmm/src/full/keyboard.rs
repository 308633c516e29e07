//! A US keyboard.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::{Code, Fault, Result};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::machine::Machine;
use crate::qemu::qmp::Qmp;

const MAX_STROKES: usize = 16_384;
/// The keyboard holds 16 bytes, and a key takes up to three to come up.
const MAX_KEYS_HELD: usize = 5;

/// After each stroke, for the program that the guest's kernel passes it on to.
const PAUSE: Duration = Duration::from_millis(4);
const TIMEOUT: Duration = Duration::from_secs(30);

/// QEMU's name for a key, and what it types without and with shift. Letters go by their own names.
const SYMBOLS: [(&str, char, char); 21] = [
    ("1", '1', '!'),
    ("2", '2', '@'),
    ("3", '3', '#'),
    ("4", '4', '$'),
    ("5", '5', '%'),
    ("6", '6', '^'),
    ("7", '7', '&'),
    ("8", '8', '*'),
    ("9", '9', '('),
    ("0", '0', ')'),
    ("minus", '-', '_'),
    ("equal", '=', '+'),
    ("bracket_left", '[', '{'),
    ("bracket_right", ']', '}'),
    ("backslash", '\\', '|'),
    ("semicolon", ';', ':'),
    ("apostrophe", '\'', '"'),
    ("grave_accent", '`', '~'),
    ("comma", ',', '<'),
    ("dot", '.', '>'),
    ("slash", '/', '?'),
];

/// Ours, and QEMU's where that differs.
const NAMES: &str = "enter=ret tab space=spc backspace escape=esc esc delete insert home end page_up=pgup \
    page_down=pgdn up down left right shift ctrl alt altgr=alt_r meta=meta_l menu=compose caps_lock num_lock \
    print power volume_up=volumeup volume_down=volumedown back=ac_back f1 f2 f3 f4 f5 f6 f7 f8 f9 f10 f11 f12";

/// Keys that go down in order, and come up in reverse.
pub type Stroke = Vec<String>;

pub fn strokes_of_text(text: &str) -> Result<Vec<Stroke>> {
    let stroke = |letter| {
        stroke_of(letter).ok_or_else(|| Fault::invalid(format!("a US keyboard has no key for {letter:?}")))
    };
    check_count(text.chars().count())?;
    text.replace("\r\n", "\n").chars().map(stroke).collect()
}

pub fn strokes_of_keys(chords: &[String]) -> Result<Vec<Stroke>> {
    let stroke = |chord: &String| {
        // A plus that comes last is the key itself.
        let (held, last) = match chord.strip_suffix('+') {
            Some(held) => (held.strip_suffix('+').unwrap_or(held), Some("+")),
            None => (chord.as_str(), None),
        };
        let names = held.split('+').filter(|_| !held.is_empty() || last.is_none()).chain(last);
        let keys = names.map(keys_named).collect::<Result<Vec<_>>>()?.concat();
        if keys.len() > MAX_KEYS_HELD {
            return Err(Fault::invalid(format!("at most {MAX_KEYS_HELD} keys can be held together")));
        }
        Ok(keys)
    };
    check_count(chords.len())?;
    chords.iter().map(stroke).collect()
}

pub async fn press_keys(machine: &Arc<Machine>, strokes: Vec<Stroke>) -> Result<()> {
    for stroke in strokes {
        // Both in one turn, so that no cancelled call leaves a key down, and no slow host makes one repeat.
        let press = move |qmp: &mut Qmp| {
            let event = |key, down| json!({ "type": "key", "data": { "down": down, "key": { "type": "qcode", "data": key } } });
            let events = stroke
                .iter()
                .map(|key| event(key, true))
                .chain(stroke.iter().rev().map(|key| event(key, false)));
            qmp.run("input-send-event", json!({ "events": events.collect::<Vec<_>>() }))
        };
        machine.with_qemu(press).await?;
        let deadline = Instant::now() + TIMEOUT;
        sleep(PAUSE).await;
        while machine.with_qemu(has_unread_bytes).await? {
            if Instant::now() > deadline {
                return Err(Fault::new(Code::Unavailable, "the guest does not read its keyboard"));
            }
            sleep(PAUSE).await;
        }
    }
    Ok(())
}

/// The keyboard drops what it has no room for, and only its controller's status register shows a backlog.
fn has_unread_bytes(qmp: &mut Qmp) -> io::Result<bool> {
    let printed = qmp.type_in("i /b 0x64")?;
    let status = printed.trim().rsplit("0x").next().and_then(|digits| u8::from_str_radix(digits, 16).ok());
    status.map(|status| status & 1 != 0).ok_or_else(|| io::Error::other(printed))
}

fn check_count(count: usize) -> Result<()> {
    let too_many = || Fault::invalid(format!("one call presses at most {MAX_STROKES} keys, not {count}"));
    (count <= MAX_STROKES).then_some(()).ok_or_else(too_many)
}

/// The case of a name means nothing, so `ctrl+C` holds no shift.
fn keys_named(name: &str) -> Result<Stroke> {
    let lower = name.trim().to_ascii_lowercase();
    let mut names = NAMES.split_whitespace().map(|pair| pair.split_once('=').unwrap_or((pair, pair)));
    let keys = match lower.parse() {
        Ok(letter) => stroke_of(letter),
        Err(_) => names.clone().find(|(ours, _)| *ours == lower).map(|(_, qemu)| vec![qemu.to_owned()]),
    };
    keys.ok_or_else(|| {
        let known = names.by_ref().map(|(ours, _)| ours).collect::<Vec<_>>().join(", ");
        Fault::invalid(format!(
            "no key is named '{:.32}': give a character, or one of {known}",
            name.escape_debug().to_string()
        ))
    })
}

fn stroke_of(letter: char) -> Option<Stroke> {
    let (key, is_shifted) = match letter {
        'a'..='z' | 'A'..='Z' => (letter.to_ascii_lowercase().to_string(), letter.is_ascii_uppercase()),
        ' ' => ("spc".into(), false),
        '\n' | '\r' => ("ret".into(), false),
        '\t' => ("tab".into(), false),
        _ => {
            let (key, _, shifted) =
                SYMBOLS.iter().find(|(_, plain, shifted)| [plain, shifted].contains(&&letter))?;
            ((*key).into(), letter == *shifted)
        }
    };
    Some(is_shifted.then(|| "shift".to_owned()).into_iter().chain([key]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(chord: &str) -> Result<String> {
        strokes_of_keys(&[chord.to_owned()]).map(|strokes| strokes[0].join(" "))
    }

    #[test]
    fn a_chord_is_read_as_people_write_it() {
        assert_eq!(keys("Ctrl + Alt + Delete").unwrap(), "ctrl alt delete");
        assert_eq!(keys("ctrl+C").unwrap(), "ctrl c");
        assert_eq!(keys("ctrl++").unwrap(), "ctrl shift equal");
        assert_eq!(keys("+").unwrap(), "shift equal");
        for bad in ["", "ctrl-c", "ctrl++c", "é", "a+b+c+d+e+f"] {
            assert_eq!(keys(bad).unwrap_err().code, Code::InvalidArgument, "{bad}");
        }
    }
}
