use dsec_proto::{Code, SandboxId};
use proptest::prelude::*;

use crate::support::seeded;

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn an_id_survives_being_text(random: [u8; 10], node: u32, shard: u16) {
        let id = SandboxId::new(random, node, shard);
        let text = id.to_string();
        prop_assert_eq!(text.len(), 32);
        prop_assert_eq!(&text[..2], format!("{:02x}", random[0]));
        prop_assert_eq!(text.parse(), Ok(id));
        prop_assert_eq!(id.node(), node);
    }

    #[test]
    fn any_number_of_shards_has_an_owner(random: [u8; 10], shard in 0..64u16, shards in 1..64u16) {
        let owner = SandboxId::new(random, u32::MAX, shard).shard(shards);
        prop_assert!(owner < shards);
        prop_assert!(owner == shard || shard >= shards);
    }

    #[test]
    fn other_text_names_no_sandbox(text in r"[0-9a-f]{0,31}|[0-9a-f]{33,99}|[-+ g][0-9a-f]{31}|é{16,99}") {
        prop_assert_eq!(text.parse::<SandboxId>().unwrap_err().code, Code::SandboxNotFound);
    }
}
