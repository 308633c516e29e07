//! The step cache's keys.

/// Changing what a step does, or what goes into a key, needs a new version here.
const VERSION: &str = "dsec build cache 2";

/// A digest of a series of fields, in which no two series run together alike.
#[derive(Clone, Debug)]
pub struct Key(Box<blake3::Hasher>);

impl Key {
    pub fn new(kind: &str) -> Self {
        let mut key = Self(Box::new(blake3::Hasher::new_derive_key(VERSION)));
        key.add(kind);
        key
    }

    pub fn add(&mut self, field: impl AsRef<[u8]>) -> &mut Self {
        self.0.update(&(field.as_ref().len() as u64).to_le_bytes()).update(field.as_ref());
        self
    }

    pub fn add_all(&mut self, fields: impl IntoIterator<Item = impl AsRef<[u8]>>) -> &mut Self {
        let count = fields.into_iter().map(|field| _ = self.add(field)).count();
        self.add(count.to_string())
    }

    pub fn to_hex(&self) -> String {
        self.0.finalize().to_string()
    }
}
