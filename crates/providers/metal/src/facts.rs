//! The facts that `host.sh` gathers on a host.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use windlass_protocol::{Boot, Report};

/// The values of each key, as `say` in `host.sh` has printed them.
#[derive(Default)]
pub(crate) struct Facts(HashMap<String, Vec<String>>);

/// The marker: the file on a host that says which cluster the host belongs to. Each field is one of
/// its lines.
pub(crate) struct Marker<'a> {
    /// The cluster's id and the host's name in that cluster, separated by a space.
    pub owner: &'a str,
    /// The cluster's name.
    pub cluster: &'a str,
    /// The location of the cluster's state store.
    pub store: &'a str,
}

impl Marker<'_> {
    pub fn cluster_id(&self) -> &str {
        self.owner.split_once(' ').unwrap_or_default().0
    }

    pub fn host_name(&self) -> &str {
        self.owner.split_once(' ').unwrap_or_default().1
    }

    pub fn text(&self) -> String {
        format!("{}\n{}\n{}\n", self.owner, self.cluster, self.store)
    }
}

/// Parses an agent's health report. A damaged report counts as none, because a node can write
/// anything, and that must not stop a command such as `delete`.
pub(crate) fn parse_report(bytes: &[u8]) -> Option<Report> {
    windlass_state::decode("the report", bytes).ok()
}

impl Facts {
    /// Adds the facts in a script's output, where each is `KEY=VALUE` and a NUL byte.
    pub fn add(&mut self, output: &[u8]) {
        for (key, value) in String::from_utf8_lossy(output)
            .split('\0')
            .filter_map(|fact| fact.split_once('='))
        {
            self.0.entry(key.into()).or_default().push(value.into());
        }
    }

    pub fn all(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0.get(key).into_iter().flatten().map(String::as_str)
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// Returns the first value of a key, which is empty if the host has not said it.
    pub fn one(&self, key: &str) -> &str {
        self.all(key).next().unwrap_or_default()
    }

    /// Returns the host's architecture, under Kubernetes' name if it is amd64 or arm64.
    pub fn architecture(&self) -> &str {
        match self.one("machine") {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        }
    }

    /// Returns the minor version of the host's glibc 2.
    pub fn glibc(&self) -> Option<u32> {
        self.one("libc")
            .strip_prefix("glibc 2.")?
            .split('.')
            .next()?
            .parse()
            .ok()
    }

    pub fn marker(&self) -> Option<Marker<'_>> {
        let mut lines = self.all("marker").next()?.lines();
        let [owner, cluster, store] = std::array::from_fn(|_| lines.next().unwrap_or_default());
        Some(Marker {
            owner,
            cluster,
            store,
        })
    }

    pub fn is_owned_by(&self, owner: &str) -> bool {
        self.marker().is_some_and(|marker| marker.owner == owner)
    }

    /// Returns the address that the host's node was given, from the boot document that its agent
    /// starts with. It returns `None` if the host has no node.
    pub fn node_address(&self) -> Option<Ipv4Addr> {
        let boot: Boot = windlass_state::decode("", self.one("boot").as_bytes()).ok()?;
        Some(boot.in_place?.address)
    }

    pub fn report(&self) -> Option<Report> {
        parse_report(self.one("report").strip_prefix('+')?.as_bytes())
    }

    /// Returns each of the host's addresses with its prefix length, after the name of its network
    /// interface.
    pub fn ranges(&self) -> impl Iterator<Item = (&str, Ipv4Net)> {
        self.all("range").filter_map(|text| {
            let (link, range) = text.split_once(' ')?;
            // The address of a point-to-point link is printed without a prefix length.
            let single = || range.parse::<Ipv4Addr>().ok().map(Ipv4Net::from);
            Some((link, range.parse().ok().or_else(single)?))
        })
    }

    pub fn has_address(&self, address: Ipv4Addr) -> bool {
        self.ranges().any(|(_, range)| range.addr() == address)
    }

    /// The address from which the host sends along its default route.
    pub fn default_address(&self) -> Option<Ipv4Addr> {
        let after = |word: &str| {
            self.one("route")
                .split(' ')
                .skip_while(|found| *found != word)
                .nth(1)
        };
        let of_link = || {
            self.ranges()
                .find(|(link, _)| Some(*link) == after("dev"))
                .map(|(_, range)| range.addr())
        };
        after("src")
            .and_then(|address| address.parse().ok())
            .or_else(of_link)
    }
}
