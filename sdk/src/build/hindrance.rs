//! Whether a `RUN` may have failed for want of the network.

use crate::sandbox::Sandbox;

/// What a failed command lacked of the network, if it tried to use any.
pub async fn of_network(sandbox: &Sandbox) -> Option<String> {
    let info = sandbox.info().await.ok()?;
    let none = || "it had no network, as no rule allowed any".to_owned();
    // Without a rule it has no link, and so no router to record its attempts.
    if info.network_rules.is_empty() {
        return has_tried_to_leave(sandbox).await.then(none);
    }
    let refused = first_refused(sandbox).await?;
    if !info.network_rules.values().any(|allow| *allow) {
        return Some(none());
    }
    Some(info.warnings.into_iter().next().unwrap_or_else(|| format!("its network rules refused {refused}")))
}

async fn first_refused(sandbox: &Sandbox) -> Option<String> {
    let mut steps = sandbox.trajectory();
    loop {
        let mut refusals = steps.next_step().await.ok()??.refusals.into_iter();
        if let Some(first) = refusals.find(|refusal| matches!(refusal.kind, "connection" | "lookup")) {
            return Some(first.target);
        }
    }
}

/// The kernel counts, for each network namespace, the packets that had no route. A lookup with no name server goes to
/// a closed port of the loopback.
async fn has_tried_to_leave(sandbox: &Sandbox) -> bool {
    let read = async |path| String::from_utf8(sandbox.read_file(path).await.unwrap_or_default());
    let (ipv4, ipv6) =
        (read("/proc/net/snmp").await.unwrap_or_default(), read("/proc/net/snmp6").await.unwrap_or_default());
    // Lines come in pairs: a protocol's names, and then its counts.
    let lines = Vec::from_iter(ipv4.lines().map(str::split_whitespace));
    let ipv4 = lines.as_chunks().0.iter().flat_map(|[names, counts]| names.clone().zip(counts.clone()));
    let ipv6 = ipv6.lines().filter_map(|line| line.split_once(char::is_whitespace));
    ipv4.chain(ipv6).any(|(name, count)| {
        matches!(name, "OutNoRoutes" | "NoPorts" | "Ip6OutNoRoutes") && count.trim() != "0"
    })
}
