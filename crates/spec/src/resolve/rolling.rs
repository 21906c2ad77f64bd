//! The limits of a roll.

use crate::diagnostic::{Code, Diagnostics};
use crate::group::{Group, Role, RollingUpdate};
use crate::manifest::Field;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Limit {
    Nodes(u32),
    Percent(u32),
}

fn limit(field: &Field, found: &mut Diagnostics) -> Option<Limit> {
    field.read(crate::fields::Type::Amount)?;
    field.parse_with(found, |text| {
        let limit = match text.strip_suffix('%') {
            Some(percent) => percent
                .parse()
                .ok()
                .filter(|percent| *percent <= 100)
                .map(Limit::Percent),
            None => text
                .parse()
                .ok()
                .filter(|nodes| *nodes <= 5000)
                .map(Limit::Nodes),
        };
        limit.ok_or(format!(
            "{text} is not a number of nodes such as 2, or a percentage such as 25%"
        ))
    })
}

/// A percentage is rounded down, but never to nothing.
fn at_least_one(limit: Limit, of: u32) -> u32 {
    match limit {
        Limit::Nodes(nodes) => nodes,
        Limit::Percent(percent) => (of.saturating_mul(percent) / 100).max(1),
    }
}

/// Each field is the group's, or else the cluster's, as in kOps.
pub(super) fn of_group(
    group: &Group,
    section: &Field,
    cluster: &Field,
    found: &mut Diagnostics,
) -> RollingUpdate {
    let field = |name| {
        Some(section.get(name))
            .filter(Field::is_set)
            .unwrap_or(cluster.get(name))
    };
    let surge = limit(&field("maxSurge"), found);
    let unavailable = limit(&field("maxUnavailable"), found);
    let drain_and_terminate = field("drainAndTerminate").flag().unwrap_or(true);
    let is_zero = |limit| matches!(limit, Some(Limit::Nodes(0) | Limit::Percent(0)));
    if group.role == Role::ControlPlane {
        if section.get("maxSurge").is_set() && !is_zero(surge) {
            section
                .get("maxSurge")
                .invalid(
                    found,
                    "a control plane can't surge, because it has one etcd disk",
                )
                .hint("remove it");
        }
        if section.get("maxUnavailable").is_set()
            && unavailable.is_some_and(|limit| at_least_one(limit, group.size) != 1)
        {
            let message =
                "maxUnavailable has no effect here: control planes go one at a time".into();
            section
                .get("maxUnavailable")
                .report(found, Code::NoEffect, message);
        }
        return RollingUpdate {
            drain_and_terminate,
            ..RollingUpdate::default()
        };
    }
    let stays_whole = unavailable == Some(Limit::Nodes(0));
    if stays_whole && is_zero(surge) {
        field("maxUnavailable")
            .invalid(found, "maxSurge is 0 too, so no node could be replaced")
            .hint("raise one of the two");
    }
    let max_surge = match surge {
        Some(Limit::Nodes(nodes)) => nodes,
        Some(Limit::Percent(percent)) => (group.size * percent).div_ceil(100),
        None => stays_whole.into(),
    };
    let max_unavailable = unavailable.map_or((max_surge == 0).into(), |limit| {
        at_least_one(limit, group.size)
    });
    RollingUpdate {
        max_surge,
        max_unavailable,
        drain_and_terminate,
    }
}

pub(super) fn max_concurrent(section: &Field, workers: u32, found: &mut Diagnostics) -> u32 {
    // They are checked even if every group has its own.
    let [field, ..] = ["maxConcurrentNodes", "maxSurge", "maxUnavailable"]
        .map(|name| (section.get(name), limit(&section.get(name), found)));
    if field.1 == Some(Limit::Nodes(0)) {
        field
            .0
            .invalid(found, "no node could be replaced")
            .hint("use 1 or more");
    }
    at_least_one(field.1.unwrap_or(Limit::Percent(10)), workers)
}
