//! The VPC, its subnets and their ways out.

use serde_json::{Value, json};
use windlass_spec::aws::{Subnet, SubnetKind};

use super::{Model, reference_to};
use crate::kind::Kind;
use crate::properties::{Read, drop_nulls};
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
            .location
            .network_id
            .clone()
            .unwrap_or(reference_to(Kind::Vpc, self.cluster.name.as_str()))
    }

    pub(super) fn subnet(&self, name: &str) -> Option<String> {
        self.aws.subnet(name).map(|subnet| {
            subnet
                .id
                .clone()
                .unwrap_or(reference_to(Kind::Subnet, &name_of(subnet)))
        })
    }

    pub(super) fn network(&mut self) {
        let name = self.cluster.name.as_str();
        let vpc = self.vpc();
        if self.aws.location.network_id.is_none() {
            let properties =
                json!({ "cidr_block": self.cluster.network.nodes, "enable_dns_hostnames": true });
            self.add(
                Kind::Vpc.id(name),
                name,
                properties,
                "the cluster's network",
            );
            for range in self.spec.texts("additionalNetworkCIDRs") {
                let properties = json!({ "vpc_id": vpc, "cidr_block": range });
                self.add_untagged(
                    Kind::VpcRange.id(range),
                    properties,
                    "it is in additionalNetworkCIDRs",
                );
            }
            self.add(
                Kind::InternetGateway.id(name),
                name,
                json!({ "vpc_id": vpc }),
                "the way to the internet",
            );
            if self
                .aws
                .location
                .dns
                .as_ref()
                .is_some_and(|zone| zone.is_private)
            {
                let properties = json!({ "zone_id": self.looked_up.zone, "vpc_id": vpc });
                let purpose = "the VPC resolves the names in the private zone";
                self.add_untagged(Kind::ZoneAssociation.id(name), properties, purpose);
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
            let ranges = self.ids(&[Kind::VpcRange]);
            let purpose = format!("subnet {} of the manifest", subnet.name);
            let added = self.add(
                Kind::Subnet.id(name_of(subnet)),
                &self.named(&subnet.name),
                properties,
                &purpose,
            );
            added.needs.extend(ranges);
            // Its table is then somebody else's to choose.
            drop_nulls(&mut added.properties);
        }
    }

    fn route_table(&mut self, subnet: &Subnet) -> Option<String> {
        let way_out = match (subnet.kind, subnet.egress.as_deref()) {
            (_, Some("External")) => return None,
            (SubnetKind::Private, Some(id)) if !id.starts_with("eipalloc-") => id.to_owned(),
            (SubnetKind::Private, address) => self.nat(&subnet.zone, address)?,
            _ if self.aws.location.network_id.is_some() => self.looked_up.gateway.clone(),
            _ => reference_to(Kind::InternetGateway, self.cluster.name.as_str()),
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
            Kind::RouteTable.id(&name),
            &title,
            properties,
            "a subnet's routes",
        );
        Some(reference_to(Kind::RouteTable, &name))
    }

    /// There is one NAT gateway for each zone, or for each address that the manifest gives.
    fn nat(&mut self, zone: &str, address: Option<&str>) -> Option<String> {
        let public = self
            .aws
            .subnets
            .iter()
            .filter(|subnet| subnet.zone == zone && subnet.kind != SubnetKind::Private);
        let subnet = self.subnet(&public.min_by_key(|subnet| subnet.kind)?.name)?;
        let name = address.unwrap_or(zone);
        let gateway = self.ids(&[Kind::InternetGateway]);
        if address.is_none() {
            self.add(
                Kind::ElasticIp.id(zone),
                &self.named(zone),
                json!({}),
                "the NAT gateway's address",
            );
        }
        let properties = json!({ "subnet_id": subnet, "allocation_id": address.map_or(reference_to(Kind::ElasticIp, zone), str::to_owned) });
        self.add(
            Kind::NatGateway.id(name),
            &self.named(name),
            properties,
            "the way out of a private subnet",
        )
        .needs
        .extend(gateway);
        Some(reference_to(Kind::NatGateway, name))
    }
}
