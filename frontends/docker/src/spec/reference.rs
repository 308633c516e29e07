//! Images' names, which Docker's clients write in several ways.

/// As the store has it: without Docker Hub's host, its `library/`, or the tag `latest`.
pub fn stored(name: &str) -> &str {
    let name =
        ["docker.io/", "index.docker.io/"].iter().find_map(|host| name.strip_prefix(host)).unwrap_or(name);
    let name = name.strip_prefix("library/").filter(|rest| !rest.contains('/')).unwrap_or(name);
    name.strip_suffix(":latest").unwrap_or(name)
}

pub fn has_tag(name: &str) -> bool {
    name.rsplit('/').next().is_some_and(|last| last.contains([':', '@']))
}

/// As Docker shows it.
pub fn shown(name: &str) -> String {
    let name = stored(name);
    if has_tag(name) { name.into() } else { format!("{name}:latest") }
}

/// `tag` may be a digest.
pub fn join(repository: &str, tag: Option<&str>) -> String {
    match tag {
        Some(digest) if digest.contains(':') => format!("{repository}@{digest}"),
        Some(tag) => format!("{}:{tag}", without_tag(repository)),
        None => repository.into(),
    }
}

pub fn without_tag(name: &str) -> &str {
    name.rsplit_once(':').filter(|_| has_tag(name)).map_or(name, |(repository, _)| repository)
}

/// The start of an id, if it could be one.
pub fn id_prefix(reference: &str) -> Option<&str> {
    let digits = reference.strip_prefix("sha256:").unwrap_or(reference);
    (!digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(digits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ways_to_write_a_name_are_one_name() {
        for name in ["alpine", "alpine:latest", "library/alpine", "docker.io/library/alpine:latest"] {
            assert_eq!((stored(name), shown(name).as_str()), ("alpine", "alpine:latest"));
        }
        assert_eq!(shown("localhost:5000/library/app"), "localhost:5000/library/app:latest");
        assert_eq!(join("localhost:5000/app", Some("1")), "localhost:5000/app:1");
    }
}
