//! The VPC, its subnets and their ways out.

use serde_json::{Value, json};
use windlass_plan::ResourceId;
use windlass_spec::aws::{Subnet, SubnetKind};

use super::{Model, to};
use crate::properties::Read;
use crate::resources::network::{ADDRESS, GATEWAY, NAT, RANGE, VPC};
use crate::resources::subnets::{ROUTE_TABLE, SUBNET};
use crate::resources::zone_associations::ZONE_ASSOCIATION;
use crate::tags;

/// By its range, so that a new name in the manifest makes no new subnet.
fn name_of(subnet: &Subnet) -> String {
    subnet
        .range
        .map(|range| range.to_string())
        .unwrap_or_default()
}

impl Model<'_> {
    pub(super) fn vpc(&self) -> String {
        self.aws
            .place
            .network_id
            .clone()
            .unwrap_or(to(VPC, self.cluster.name.as_str()))
    }

    pub(super) fn subnet(&self, name: &str) -> Option<String> {
        self.aws
            .subnet(name)
            .map(|subnet| subnet.id.clone().unwrap_or(to(SUBNET, &name_of(subnet))))
    }

    pub(super) fn network(&mut self) {
        let (name, vpc) = (self.cluster.name.as_str(), self.vpc());
        if self.aws.place.network_id.is_none() {
            let properties =
                json!({ "cidr_block": self.cluster.network.nodes, "enable_dns_hostnames": true });
            self.add(
                ResourceId::new(VPC, name),
                name,
                properties,
                "the cluster's network",
            );
            for range in self.spec.texts("additionalNetworkCIDRs") {
                let properties = json!({ "vpc_id": vpc, "cidr_block": range });
                self.add_untagged(
                    ResourceId::new(RANGE, range),
                    properties,
                    "it is in additionalNetworkCIDRs",
                );
            }
            self.add(
                ResourceId::new(GATEWAY, name),
                name,
                json!({ "vpc_id": vpc }),
                "the way to the internet",
            );
            if self
                .aws
                .place
                .dns
                .as_ref()
                .is_some_and(|zone| zone.is_private)
            {
                let properties = json!({ "zone_id": self.facts.zone, "vpc_id": vpc });
                let purpose = "the VPC resolves the names in the private zone";
                self.add_untagged(ResourceId::new(ZONE_ASSOCIATION, name), properties, purpose);
            }
        }
        for subnet in self.aws.subnets.iter().filter(|subnet| subnet.id.is_none()) {
            let mut tags = json!({ "SubnetType": format!("{:?}", subnet.kind) });
            if self.spec["DisableSubnetTags"] != true {
                let is_private = subnet.kind == SubnetKind::Private;
                let has_private = self
                    .aws
                    .subnets
                    .iter()
                    .any(|other| other.kind == SubnetKind::Private);
                tags["kubernetes.io/role/elb"] = json!((!is_private).then_some("1"));
                tags["kubernetes.io/role/internal-elb"] =
                    json!((is_private || !has_private).then_some("1"));
            }
            let table = self.route_table(subnet);
            let properties = json!({ "vpc_id": vpc, "cidr_block": subnet.range, "availability_zone": subnet.zone, "route_table": table, "tags": tags });
            let (ranges, purpose) = (
                self.ids(&[RANGE]),
                format!("subnet {} of the manifest", subnet.name),
            );
            let added = self.add(
                ResourceId::new(SUBNET, name_of(subnet)),
                &self.named(&subnet.name),
                properties,
                &purpose,
            );
            added.needs.extend(ranges);
            // Its table is then somebody else's to choose.
            added
                .properties
                .as_object_mut()
                .into_iter()
                .for_each(|own| own.retain(|_, value| !value.is_null()));
        }
    }

    fn route_table(&mut self, subnet: &Subnet) -> Option<String> {
        let way_out = match (subnet.kind, subnet.egress.as_deref()) {
            (_, Some("External")) => return None,
            (SubnetKind::Private, Some(id)) if !id.starts_with("eipalloc-") => id.to_owned(),
            (SubnetKind::Private, address) => self.nat(&subnet.zone, address)?,
            _ if self.aws.place.network_id.is_some() => self.facts.gateway.clone(),
            _ => to(GATEWAY, self.cluster.name.as_str()),
        };
        let (name, title) = match subnet.kind != SubnetKind::Private && subnet.routes.is_empty() {
            true => ("public".into(), self.cluster.name.to_string()),
            false => (name_of(subnet), self.named(&subnet.name)),
        };
        let mut routes = subnet.routes.clone();
        routes.entry("0.0.0.0/0".into()).or_insert(way_out);
        let tags: Value = routes
            .keys()
            .map(|range| (format!("{}{range}", tags::ROUTE), "owned"))
            .collect();
        let properties = json!({ "vpc_id": self.vpc(), "routes": routes, "tags": tags });
        self.add(
            ResourceId::new(ROUTE_TABLE, &name),
            &title,
            properties,
            "a subnet's routes",
        );
        Some(to(ROUTE_TABLE, &name))
    }

    /// One for each zone, or for each address that the manifest gives.
    fn nat(&mut self, zone: &str, address: Option<&str>) -> Option<String> {
        let public = self
            .aws
            .subnets
            .iter()
            .filter(|own| own.zone == zone && own.kind != SubnetKind::Private);
        let subnet = self.subnet(&public.min_by_key(|own| own.kind)?.name)?;
        let (name, gateway) = (address.unwrap_or(zone), self.ids(&[GATEWAY]));
        if address.is_none() {
            self.add(
                ResourceId::new(ADDRESS, zone),
                &self.named(zone),
                json!({}),
                "the NAT gateway's address",
            );
        }
        let properties = json!({ "subnet_id": subnet, "allocation_id": address.map_or(to(ADDRESS, zone), str::to_owned) });
        self.add(
            ResourceId::new(NAT, name),
            &self.named(name),
            properties,
            "the way out of a private subnet",
        )
        .needs
        .extend(gateway);
        Some(to(NAT, name))
    }
}
