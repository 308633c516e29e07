//! What the four schemas have in common. Each is a union of messages, whose module declares it with [`schema!`].

use std::fmt::Debug;

use flatbuffers::{FlatBufferBuilder, InvalidFlatbuffer, VerifierOptions};

use crate::generated::dsec::{ChunkT, Code, CreditT, FaultT as Fault, HelloT, WelcomeT};

/// One message, and the call that it belongs to.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame<S> {
    pub call: u64,
    /// Ends the call, in both directions.
    pub last: bool,
    pub body: S,
    /// In a call's first frame: the project that the call is confined to.
    pub project: Option<String>,
}

impl<S> Frame<S> {
    pub fn new(call: u64, last: bool, body: impl Into<S>) -> Self {
        Self { call, last, body: body.into(), project: None }
    }
}

/// A union of messages. One whose tag the union lacks is read as `NONE`, whatever other schema has it.
pub trait Schema: Clone + Debug + PartialEq {
    fn name(&self) -> &'static str;
    /// The size of a `Chunk`'s data, and otherwise 0.
    fn payload_bytes(&self) -> usize;
    fn write(frame: &Frame<Self>, builder: &mut FlatBufferBuilder);
    fn read(options: &VerifierOptions, bytes: &[u8]) -> Result<Frame<Self>, InvalidFlatbuffer>;

    /// The fault for a message that has no place where it came.
    fn unexpected(&self) -> Fault {
        match self.name() {
            "NONE" => Fault::new(Code::Unsupported, "this version of dsec does not know the message"),
            name => Fault::new(Code::Protocol, format!("unexpected {name} message")),
        }
    }
}

/// A schema that calls are made in.
pub trait Protocol:
    Schema + From<HelloT> + From<WelcomeT> + From<CreditT> + From<Fault> + From<ChunkT>
{
    fn control(&self) -> Option<Control<'_>>;

    /// A request as it is sent, in a form that an older callee cannot take for a plainer one.
    fn wrapped(self) -> Self {
        self
    }

    /// Undoes [`Self::wrapped`].
    fn unwrapped(self) -> Self {
        self
    }
}

/// The messages that a connection or a call itself acts on.
#[derive(Debug)]
pub enum Control<'a> {
    Hello(&'a HelloT),
    Welcome(&'a WelcomeT),
    Credit(&'a CreditT),
    Fault(&'a Fault),
    Done,
    EndOfInput,
}

/// Makes the `Body` in scope a [`Schema`], with conversions to and from each of its messages. Its `own` tables are
/// exported under their names. The `shared` ones are the public API's, and only they convert to and from that.
macro_rules! schema {
    ($frame:ident, $args:ident, $tag:ident; own: $($own:ident = $table:ident),*; $(shared: $($shared:ident),*;)?) => {
        $(
            pub use tables::$table as $own;
            schema!(@member $own, $own);
        )*
        $(
            $(schema!(@member $shared, crate::message::$shared);)*
            schema!(@convert crate::message::Body, Body, $($shared),*);
            schema!(@convert Body, crate::message::Body, $($shared),*);
        )?

        impl Body {
            /// The message's name in the schema.
            pub fn name(&self) -> &'static str {
                match self {
                    Self::NONE => "NONE",
                    $(Self::$own(_) => stringify!($own),)*
                    $($(Self::$shared(_) => stringify!($shared),)*)?
                }
            }

            /// The fault for a message that has no place where it came.
            pub fn unexpected(&self) -> tables::FaultT {
                crate::schema::Schema::unexpected(self)
            }
        }

        impl crate::schema::Schema for Body {
            fn name(&self) -> &'static str {
                self.name()
            }

            fn payload_bytes(&self) -> usize {
                self.as_chunk().map_or(0, |chunk| chunk.data.len())
            }

            fn write(frame: &crate::schema::Frame<Self>, builder: &mut flatbuffers::FlatBufferBuilder) {
                let args = tables::$args {
                    call: frame.call,
                    last: frame.last,
                    body_type: frame.body.$tag(),
                    body: frame.body.pack(builder),
                    project: frame.project.as_deref().map(|project| builder.create_string(project)),
                };
                let root = tables::$frame::create(builder, &args);
                builder.finish_minimal(root);
            }

            fn read(
                options: &flatbuffers::VerifierOptions,
                bytes: &[u8],
            ) -> std::result::Result<crate::schema::Frame<Self>, flatbuffers::InvalidFlatbuffer> {
                let read = flatbuffers::root_with_opts::<tables::$frame>(options, bytes)?.unpack();
                Ok(crate::schema::Frame { call: read.call, last: read.last, body: read.body, project: read.project })
            }
        }
    };
    (@member $name:ident, $type:ty) => {
        impl From<$type> for Body {
            fn from(message: $type) -> Self {
                Self::$name(Box::new(message))
            }
        }

        impl TryFrom<Body> for $type {
            type Error = tables::FaultT;

            fn try_from(body: Body) -> std::result::Result<Self, tables::FaultT> {
                match body {
                    Body::$name(message) => Ok(*message),
                    other => Err(other.unexpected()),
                }
            }
        }
    };
    (@convert $from:ty, $to:ty, $($name:ident),*) => {
        impl TryFrom<$from> for $to {
            type Error = tables::FaultT;

            fn try_from(body: $from) -> std::result::Result<Self, tables::FaultT> {
                type Source = $from;
                match body {
                    $(Source::$name(message) => Ok(Self::$name(message)),)*
                    other => Err(other.unexpected()),
                }
            }
        }
    };
}

/// Makes the `Body` in scope a [`Protocol`].
macro_rules! protocol {
    // The two functions wrap and unwrap every other request.
    (with commands, $wrap:path, $unwrap:path) => {
        protocol! {
            fn wrapped(self) -> Self {
                let (command, starts_job) = match self {
                    Self::Exec(command) if command.revision() > 0 => (command, false),
                    Self::StartJob(start) if start.command.revision() > 0 => (start.command, true),
                    other => return $wrap(other),
                };
                crate::message::Revised { revision: command.revision(), command, starts_job }.into()
            }

            fn unwrapped(self) -> Self {
                match self {
                    Self::Revised(it) if it.revision > crate::message::Exec::REVISION => Self::NONE,
                    Self::Revised(it) if it.starts_job => crate::message::StartJob { command: it.command }.into(),
                    Self::Revised(it) => Self::Exec(it.command),
                    other => $unwrap(other),
                }
            }
        }
    };
    ($($method:item)*) => {
        impl crate::schema::Protocol for Body {
            $($method)*

            fn control(&self) -> Option<crate::schema::Control<'_>> {
                use crate::schema::Control;
                Some(match self {
                    Self::Hello(hello) => Control::Hello(hello),
                    Self::Welcome(welcome) => Control::Welcome(welcome),
                    Self::Credit(credit) => Control::Credit(credit),
                    Self::Fault(fault) => Control::Fault(fault),
                    Self::Done(_) => Control::Done,
                    Self::EndOfInput(_) => Control::EndOfInput,
                    _ => return None,
                })
            }
        }
    };
}

pub(crate) use {protocol, schema};
