//! Reads the facts, and notes those that the caller may not read.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use futures_util::future::join_all;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        core::v1::{Namespace, Pod, Service},
        discovery::v1::EndpointSlice,
    },
};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use tokio::{net::lookup_host, time::timeout};

use super::{
    Explanation, Question, answer,
    facts::{Agent, Facts, Proxies, Subject, node_of},
    question::as_service,
};
use crate::{
    agent::{
        Key,
        view::{Table, watches},
    },
    k8s::{
        addresses::{self, Addressed, ClusterIps, PodIps},
        informer::Watched,
        lookup::{Error, Pods},
        networks::list_service_cidrs,
    },
    model::Target,
    operator::{
        api::EgressService,
        inspect::Found,
        names::{COMPONENT, SLICE_SERVICE},
        proxies,
        services::served_by,
    },
};

const LOOKUP_TIME: Duration = Duration::from_secs(5);
const NETWORKS: &str = "the cluster's own networks, which no policy captures";

/// For a Pod of `namespace`, or else of the context's. Callers set their own time limits.
pub async fn explain(
    through: &Pods,
    namespace: Option<&str>,
    question: &Question,
) -> Result<Explanation, Error> {
    let client = through.client().await?;
    let namespace = namespace.unwrap_or(client.default_namespace()).to_owned();
    let pods = Api::namespaced(client.clone(), &namespace);
    let missing = || Error::Lasting(format!("there is no Pod {namespace}/{}", question.pod));
    let facts = Facts {
        pod: pods.get_opt(&question.pod).await?.ok_or_else(missing)?,
        ..Facts::default()
    };
    let mut reader = Reader {
        client,
        namespace,
        facts,
    };
    reader.read(question).await?;
    // Which group matters is itself a part of the answer.
    let routes = answer(question, &reader.facts).routes.into_iter();
    for group in BTreeSet::from_iter(routes.filter_map(|route| route.group)) {
        reader.read_proxies(through, group).await;
    }
    Ok(answer(question, &reader.facts))
}

struct Reader {
    client: Client,
    namespace: String,
    facts: Facts,
}

/// `None` if it is forbidden. A kind that the cluster lacks has no objects.
fn allowed<T: Default>(answer: kube::Result<T>) -> Result<Option<T>, Error> {
    match answer {
        Err(kube::Error::Api(status)) if status.code == 403 => Ok(None),
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Some(T::default())),
        answer => Ok(Some(answer?)),
    }
}

async fn list<K: Watched>(api: Api<K>, params: ListParams) -> Result<Option<Vec<K>>, Error> {
    allowed(api.list(&params).await.map(|list| list.items))
}

impl Reader {
    async fn read(&mut self, question: &Question) -> Result<(), Error> {
        let groups = list(self.everywhere(), ListParams::default()).await?;
        self.facts.groups = self.note(groups, "ProxyGroups");
        self.facts.subject = self.subject(question).await?;
        match &self.facts.subject {
            Subject::Host { addresses, .. } => {
                let addresses = addresses.clone();
                self.read_policies().await?;
                let dns = self.read_agents().await?;
                self.read_networks(&dns, &addresses).await
            }
            Subject::Egress(resource) if resource.status.iter().any(|status| status.wrapped) => {
                self.read_agents().await.map(drop)
            }
            _ => Ok(()),
        }
    }

    async fn subject(&mut self, question: &Question) -> Result<Subject, Error> {
        let mut name = match &question.destination.host {
            Target::Address(address) => return self.subject_at(*address).await,
            Target::Name(name) => name.clone(),
        };
        let mut hidden = None;
        if let Some((key, is_certain)) = as_service(&name, &self.namespace) {
            let title = format!("{}/{}", key.namespace, key.name);
            let service = self.within::<Service>(&key.namespace);
            match allowed(service.get_opt(&key.name).await)? {
                None if is_certain => return Ok(Subject::Hidden(format!("Service {title}"))),
                None => hidden = Some(format!("Service {title}, if there is one")),
                Some(Some(service)) => {
                    let alias = service.spec.clone().and_then(|spec| spec.external_name);
                    match (self.subject_of(&service).await?, alias) {
                        (Subject::Inside(_), Some(alias)) => {
                            name = alias.trim_end_matches('.').to_owned();
                        }
                        (subject, _) => return Ok(subject),
                    }
                }
                // One that the operator refuses may have no Service.
                Some(None) => match self.egress_service(&key).await? {
                    found @ Subject::Egress(_) => return Ok(found),
                    _ if is_certain => return Ok(Subject::Missing(title)),
                    _ => {}
                },
            }
        }
        let addresses = self.addresses(&name, &question.addresses).await;
        if let Some(service) = hidden.take_if(|_| addresses.is_empty()) {
            return Ok(Subject::Hidden(service));
        }
        let name = Some(name);
        Ok(Subject::Host { name, addresses })
    }

    /// Of those that the name has here, only the ones of a family that the Pod has.
    async fn addresses(&self, name: &str, given: &[IpAddr]) -> Vec<IpAddr> {
        if !given.is_empty() {
            return given.to_vec();
        }
        let found = timeout(LOOKUP_TIME, lookup_host((name, 0))).await;
        let found = found
            .into_iter()
            .flatten()
            .flatten()
            .map(|found| found.ip());
        let found = Vec::from_iter(BTreeSet::from_iter(found));
        super::carrier::of_family(&found, &self.facts.pod_addresses())
    }

    async fn subject_at(&self, address: IpAddr) -> Result<Subject, Error> {
        let has = |texts: &[String]| addresses::parse(texts).any(|own| own == address);
        let services = self.all_or_own::<Service>().await?;
        let service = services.iter().find(|service| {
            let spec = service.spec.as_ref();
            spec.and_then(|spec| spec.cluster_ips.as_deref())
                .is_some_and(has)
        });
        if let Some(service) = service {
            return self.subject_of(service).await;
        }
        let mut resources = self.all_or_own::<EgressService>().await?.into_iter();
        let wrapped = resources.find(|one| one.status.iter().any(|own| has(&own.cluster_ips)));
        let host = Subject::Host {
            name: None,
            addresses: vec![address],
        };
        Ok(wrapped.map_or(host, |resource| Subject::Egress(resource.into())))
    }

    async fn subject_of(&self, service: &Service) -> Result<Subject, Error> {
        let key = served_by(service, self.facts.home().unwrap_or_default());
        match key.and_then(|key| key.split_once('/')) {
            Some((namespace, name)) => self.egress_service(&Key::new(namespace, name)).await,
            None => {
                let namespace = service.namespace().unwrap_or_default();
                Ok(Subject::Inside(format!(
                    "{namespace}/{}",
                    service.name_any()
                )))
            }
        }
    }

    async fn egress_service(&self, Key { namespace, name }: &Key) -> Result<Subject, Error> {
        let resources = self.within::<EgressService>(namespace);
        Ok(match allowed(resources.get_opt(name).await)? {
            Some(Some(resource)) => Subject::Egress(resource.into()),
            Some(None) => Subject::Missing(format!("{namespace}/{name}")),
            None => Subject::Hidden(format!("EgressService {namespace}/{name}")),
        })
    }

    async fn read_policies(&mut self) -> Result<(), Error> {
        let own = list(self.within(&self.namespace), ListParams::default()).await?;
        self.facts.policies = self.note(own, "the namespace's EgressPolicies");
        let cluster = list(self.everywhere(), ListParams::default()).await?;
        let what = "ClusterEgressPolicies, which win over a namespace's policies";
        self.facts.cluster_policies = self.note(cluster, what).unwrap_or_default();
        let namespaces = self.everywhere::<Namespace>();
        let namespace = allowed(namespaces.get(&self.namespace).await)?;
        self.facts.namespace_labels = namespace.map(|namespace| namespace.labels().clone());
        Ok(())
    }

    /// Takes their settings from the flags that the chart gives them, and returns the DNS Service.
    async fn read_agents(&mut self) -> Result<Key, Error> {
        let params = ListParams::default().labels(&format!("{COMPONENT}=agent"));
        let agents: Option<Vec<Pod>> = match self.facts.home() {
            Some(home) => list(self.within(home), params).await?,
            None => self.facts.groups.as_ref().map(|_| Vec::new()),
        };
        let agents = self.note(agents, "whether an agent runs on the Pod's node");
        let own = (agents.iter().flatten()).find(|agent| node_of(agent) == self.facts.node());
        let agent = agents.as_ref().map(|_| match own {
            Some(agent) if proxies::is_ready(agent) => Agent::Ready,
            Some(_) => Agent::Unready,
            None => Agent::Absent,
        });
        let spec = (own.or(agents.iter().flatten().next())).and_then(|agent| agent.spec.as_ref());
        let args = spec.and_then(|spec| spec.containers.first()?.args.as_ref());
        let values = |flag: &'static str| {
            let args = args.into_iter().flatten();
            args.filter_map(move |arg| arg.strip_prefix(flag))
        };
        self.facts.settings.own_namespace = self.facts.home().unwrap_or_default().to_owned();
        let settings = &mut self.facts.settings;
        settings.cluster_cidrs = values("--cluster-cidr=").flat_map(str::parse).collect();
        settings.dns_servers = values("--dns-server=").flat_map(str::parse).collect();
        self.facts.agent = agent;
        let dns = values("--dns-service=").find_map(|text| text.split_once('/'));
        let (namespace, name) = dns.unwrap_or(("kube-system", "kube-dns"));
        Ok(Key::new(namespace, name))
    }

    /// The same objects that an agent watches.
    async fn read_networks(&mut self, dns: &Key, addresses: &[IpAddr]) -> Result<(), Error> {
        let all = ListParams::default;
        let slices = |namespace: &str, service: &str| {
            let params = all().labels(&format!("{SLICE_SERVICE}={service}"));
            list::<EndpointSlice>(self.within(namespace), params)
        };
        let named = all().fields(&format!("metadata.name={}", dns.name));
        let (nodes, api_servers, dns_service, dns_endpoints) = tokio::try_join!(
            list(self.everywhere(), all()),
            slices("default", "kubernetes"),
            list(self.within(&dns.namespace), named),
            slices(&dns.namespace, &dns.name),
        )?;
        let cidrs = allowed(list_service_cidrs(self.client.clone()).await)?;
        let cluster_ips = match &cidrs {
            Some(cidrs) if !cidrs.is_empty() => Some(Vec::new()),
            _ => list::<ClusterIps>(self.everywhere(), all()).await?,
        };
        let mut networks = std::mem::take(&mut self.facts.networks);
        networks.nodes = self.table(nodes, watches::node_networks);
        networks.api_servers = self.table(api_servers, watches::endpoints);
        networks.dns_service = self.table(dns_service, watches::cluster_ips);
        networks.dns_endpoints = self.table(dns_endpoints, watches::endpoints);
        networks.cluster_ips = self.table(cluster_ips, watches::cluster_ips);
        let cidrs = self.note(cidrs, NETWORKS).unwrap_or_default();
        networks.service_cidrs = Table::from_iter([(Key::new("", ""), cidrs)]);
        self.facts.networks = networks;

        let mut held = Vec::new();
        for address in addresses {
            let params = all().fields(&format!("status.podIP={address}"));
            let pods = list::<PodIps>(self.everywhere(), params).await?;
            held.extend(pods.iter().flatten().flat_map(Addressed::addresses));
        }
        self.facts.pod_networks.all = held.into_iter().collect();
        Ok(())
    }

    async fn read_proxies(&mut self, through: &Pods, name: String) {
        let Ok(found) = Found::read(through, &name).await else {
            return;
        };
        let what = format!("the config of ProxyGroup {name}, which has all its limits");
        let config = self.note(found.config().await.ok(), &what);
        let what = format!("the proxies of ProxyGroup {name}");
        let pods = self
            .note(found.pods().await.ok(), &what)
            .unwrap_or_default();
        let answers = join_all(pods.iter().map(|pod| found.status(pod))).await;
        let mut proxies = Proxies {
            config,
            pods: Vec::new(),
        };
        for (pod, answer) in pods.into_iter().zip(answers) {
            if let Err(cause) = &answer {
                let what = format!("the status of Pod {}: {cause}", pod.name_any());
                self.facts.not_seen.push(what);
            }
            proxies.pods.push((pod, answer.ok()));
        }
        self.facts.proxies.insert(name, proxies);
    }

    fn table<K: Watched, D>(
        &mut self,
        objects: Option<Vec<K>>,
        digest: fn(K, Option<&D>) -> Option<D>,
    ) -> Table<D> {
        let objects = self.note(objects, NETWORKS).into_iter().flatten();
        let row = |object: K| Some((Key::of(&object), digest(object, None)?));
        objects.filter_map(row).collect()
    }

    fn note<T>(&mut self, read: Option<T>, what: &str) -> Option<T> {
        if read.is_none() && !self.facts.not_seen.iter().any(|noted| noted == what) {
            self.facts.not_seen.push(what.into());
        }
        read
    }

    /// Those of all namespaces, or else of the Pod's.
    async fn all_or_own<K: Watched + Resource<Scope = NamespaceResourceScope>>(
        &self,
    ) -> Result<Vec<K>, Error> {
        let mut objects = list(self.everywhere(), ListParams::default()).await?;
        if objects.is_none() {
            objects = list(self.within(&self.namespace), ListParams::default()).await?;
        }
        Ok(objects.unwrap_or_default())
    }

    fn everywhere<K: Watched>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    fn within<K: Watched + Resource<Scope = NamespaceResourceScope>>(&self, name: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), name)
    }
}
