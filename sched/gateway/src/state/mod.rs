//! What all of a gateway's tasks share.

pub mod clients;
pub mod counters;
pub mod deadline;
pub mod locator;
pub mod moved;
pub mod options;
pub mod quotas;
pub mod screen;

use self::clients::Clients;
use self::counters::Counters;
use self::locator::Locator;
use self::moved::Moved;
use self::options::Options;
use self::quotas::Quotas;
use self::screen::Screen;
use crate::iam::Iam;
use crate::nodes::Nodes;

#[derive(Debug)]
pub struct Gateway {
    pub options: Options,
    pub clients: Clients,
    pub nodes: Nodes,
    pub locator: Locator,
    pub screen: Screen,
    pub moved: Moved,
    pub iam: Iam,
    pub quotas: Quotas,
    pub counters: Counters,
}

impl Gateway {
    pub fn new(options: Options) -> Self {
        Self {
            nodes: Nodes::new(options.policy, options.node_timeout),
            options,
            clients: Clients::default(),
            locator: Locator::default(),
            screen: Screen::default(),
            moved: Moved::default(),
            iam: Iam::default(),
            quotas: Quotas::default(),
            counters: Counters::default(),
        }
    }
}
