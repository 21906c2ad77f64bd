//! What a host says about itself.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use windlass_node::{Boot, Report};

/// Each key's values, as `say` has printed them.
#[derive(Default)]
pub(crate) struct Facts(HashMap<String, Vec<String>>);

/// Whose a host is.
pub(crate) struct Marker<'a> {
    /// The cluster's id, and the host's name there.
    pub owner: &'a str,
    pub cluster: &'a str,
    pub store: &'a str,
}

impl Marker<'_> {
    pub fn text(&self) -> String {
        format!("{}\n{}\n{}\n", self.owner, self.cluster, self.store)
    }
}

/// A node can write anything there, and that must not stop a command such as `delete`.
pub(crate) fn report_in(bytes: &[u8]) -> Option<Report> {
    windlass_state::decode("the report", bytes).ok()
}

impl Facts {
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

    pub fn one(&self, key: &str) -> &str {
        self.all(key).next().unwrap_or_default()
    }

    /// By Kubernetes' name for it, if that is amd64 or arm64.
    pub fn architecture(&self) -> &str {
        match self.one("machine") {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        }
    }

    /// The minor of its glibc 2.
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

    pub fn is_of(&self, owner: &str) -> bool {
        self.marker().is_some_and(|marker| marker.owner == owner)
    }

    /// The one that its node was given.
    pub fn node_address(&self) -> Option<Ipv4Addr> {
        Some(
            windlass_state::decode::<Boot>("", self.one("boot").as_bytes())
                .ok()?
                .in_place?
                .address,
        )
    }

    pub fn report(&self) -> Option<Report> {
        report_in(self.one("report").strip_prefix('+')?.as_bytes())
    }

    /// Each address with its link's range.
    pub fn ranges(&self) -> impl Iterator<Item = (&str, Ipv4Net)> {
        self.all("range")
            .filter_map(|text| text.split_once(' '))
            .filter_map(|(link, range)| {
                Some((
                    link,
                    range
                        .parse()
                        .ok()
                        .or(range.parse::<Ipv4Addr>().ok().map(Ipv4Net::from))?,
                ))
            })
    }

    pub fn has_address(&self, address: Ipv4Addr) -> bool {
        self.ranges().any(|(_, range)| range.addr() == address)
    }

    pub fn default_address(&self) -> Option<Ipv4Addr> {
        let after = |word: &str| {
            self.one("route")
                .split(' ')
                .skip_while(|own| *own != word)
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
