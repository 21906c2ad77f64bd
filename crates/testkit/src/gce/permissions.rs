//! The permissions and predefined roles that Google is known to have. The mock refuses all others,
//! as Google would.

use std::collections::BTreeSet;

use crate::variants;

/// Returns the names in `permissions.txt`. `cargo xtask check-google-permissions` compares these
/// with Google's published list.
pub fn known() -> BTreeSet<&'static str> {
    include_str!("permissions.txt")
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect()
}

/// Returns every permission that the addons of any cluster on GCE ask for.
pub fn of_addons() -> BTreeSet<String> {
    let mut permissions = BTreeSet::new();
    for (spec, _) in variants::all()
        .into_iter()
        .filter(|(spec, _)| spec["cloudProvider"] == "gce")
    {
        let cluster = variants::resolve(&variants::documents(spec)).expect("a valid cluster");
        permissions.extend(
            windlass_addons::needs(&cluster)
                .permissions
                .into_iter()
                .map(|permission| permission.action),
        );
    }
    permissions
}
